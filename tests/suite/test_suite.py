import importlib.util
import json
import subprocess
import sys

import pytest

from conformance._bench.session import usual_targets
from conformance._runtime.settings import make_settings
from support import conformance, python_for

needs_no_paddle = pytest.mark.skipif(
    importlib.util.find_spec("paddle") is not None, reason="needs an interpreter without Paddle"
)


def collected(*arguments):
    output = conformance("test", "--collect-only", "-q", *arguments).stdout
    return [line.partition("::")[2] for line in output.splitlines() if "::" in line]


def test_markers_and_recipe_names_select():
    assert collected("-m", "paddle_static", "-k", "smoke") == [
        "test_meaning[paddle_static-smoke]",
        "test_precision[paddle_static-smoke]",
        "test_replay[paddle_static-smoke]",
        "test_graph[paddle_static-smoke]",
        "test_modes[paddle_static-smoke-float64]",
        "test_modes[paddle_static-smoke-float32]",
        "test_resume[paddle_static-smoke]",
        "test_pin[paddle_static-smoke]",
    ]


def test_slow_tests_run_only_when_named():
    def recipes(marks):
        return {name.rstrip("]").split("-")[1] for name in collected("-m", marks)}

    assert recipes("torch_static") == {"smoke", "gpt2", "llama"}
    assert recipes("torch_static and slow") == {"standard", "classic"}


def test_a_target_that_is_known_to_fail_runs_only_when_named():
    python_for("chainer")
    bare = conformance("test", "--collect-only", "-q").stdout
    assert "[chainer_dynamic-smoke]" in bare
    assert "[chainer_static" not in bare
    assert "chainer_static is known to fail: its batch norm" in bare
    assert "test_replay[chainer_static-smoke]" in collected("-m", "chainer_static")
    usual = [target.name for target in usual_targets(make_settings())]
    assert [name for name in usual if "chainer" in name] == ["chainer_dynamic"]


def test_collection_imports_no_framework(tmp_path):
    for name in ("torch", "paddle", "oneflow"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    result = conformance("test", "--collect-only", "-q", PYTHONPATH=tmp_path)
    assert result.returncode == 0
    assert "test_meaning[torch_dynamic-smoke]" in result.stdout


def test_a_mistyped_marker_is_an_error():
    result = conformance("test", "-m", "reference or paddle_statc")
    assert result.returncode == 2
    assert "Did you mean `paddle_static`" in result.stderr


def test_an_empty_selection_is_not_a_pass():
    assert conformance("test", "-k", "nothing_is_called_this").returncode == 2


@needs_no_paddle
def test_a_missing_framework_is_a_skip_but_not_a_pass(tmp_path):
    hide_tox = "from conformance._runtime import settings; settings.CHECKOUT = None"
    (tmp_path / "no_tox.py").write_text(hide_tox)
    selection = ("-m", "paddle_static or reference", "-k", "gpt2", "-p", "no_tox")
    result = conformance("test", *selection, cwd=tmp_path, CONFORMANCE_PYTHON_PADDLE="")
    assert result.returncode == 2
    assert 'skipped: paddle is not installed. Run `pip install ".[paddle]"`' in result.stdout
    assert "No target was judged" in result.stdout


@needs_no_paddle
def test_a_named_interpreter_without_the_framework_is_an_error():
    flags = ("-m", "paddle_dynamic", "-k", "smoke and meaning", f"--python=paddle={sys.executable}")
    result = conformance("test", *flags)
    assert result.returncode == 2
    assert "has no paddle" in result.stdout


def test_other_projects_keep_their_own_options(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser):\n    parser.addoption('--update-golden', type=int)\n"
    )
    (tmp_path / "test_theirs.py").write_text(
        "def test(pytestconfig):\n    assert pytestconfig.option.update_golden == 3\n"
    )
    theirs = subprocess.run([sys.executable, "-m", "pytest", "--update-golden=3"], cwd=tmp_path)
    assert theirs.returncode == 0
    assert conformance("test", "--collect-only", cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_pinning_under_xdist_writes_only_what_is_selected(tmp_path):
    python_for("torch")
    flags = ("-m", "torch_dynamic", "-k", "smoke", "--golden-dir", tmp_path)
    result = conformance("test", *flags, "--update-golden", "-n", 2)
    assert result.returncode == 0, result.stdout
    assert "torch_dynamic.json: new for this platform" in result.stdout
    written = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.json"))
    assert written == ["smoke/reference.json", "smoke/torch_dynamic.json"]

    path = tmp_path / "smoke" / "torch_dynamic.json"
    document = json.loads(path.read_text())
    document["pins"][0]["losses"][1] *= 1.0001
    path.write_text(json.dumps(document))
    result = conformance("test", *flags, "-k", "smoke and pin")
    assert result.returncode == 1
    assert "differs from its pin at step 1" in result.stdout
