import subprocess
import sys
import zipfile

import pytest

from support import CLONE, python_for, snapshot


def test_the_wheel_holds_the_goldens_and_nothing_stray(tmp_path):
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--wheel-dir", tmp_path, CLONE], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    packages = {name.split("/")[0] for name in names if ".dist-info" not in name}
    adapters = ("torch", "paddle", "oneflow", "chainer", "onnx", "tvm")
    assert packages == {"conformance", *(f"conformance_{name}" for name in adapters)}
    assert "conformance_chainer/divergences.toml" in names
    assert "conformance/_shipped/standard/reference.json" in names
    assert "conformance/_report/templates/report.html" in names


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_passes_outside_the_clone(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip = [tmp_path / "env/bin/pip", "--quiet"]
    package = f"git+{CLONE.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, CLONE], check=True)
        package = next(tmp_path.glob("*.whl"))
    subprocess.run([*pip, "install", "--compile", package], check=True)
    installed = next(tmp_path.glob("env/lib/*/site-packages/conformance"))
    before = snapshot(installed)
    command = [tmp_path / "env/bin/conformance", "test", "-m", "paddle_static", "-k", "smoke"]
    command.append(f"--python=paddle={python_for('paddle')}")
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
    assert subprocess.run([*command, "--update-golden"], cwd=tmp_path).returncode == 2
    assert snapshot(installed) == before
