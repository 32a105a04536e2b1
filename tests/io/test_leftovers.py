"""What a killed command leaves is removed later; what is in use, or a user's, is not."""

import shutil
import subprocess
import sys
import tempfile

import pytest

from conformance._io.files import write_atomically
from conformance._io.leftovers import scratch_folder
from data_files import put
from support import CLONE, conformance

HOLDER = """
import sys
from pathlib import Path
from conformance._io.leftovers import partial_file, scratch_folder
with scratch_folder() as folder, partial_file(Path(sys.argv[1])) as file:
    (folder / "inner").mkdir()
    (folder / "inner" / "link").symlink_to(Path(sys.argv[1]).parent)
    print(folder, file.name, sep="\\n", flush=True)
    input()
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def test_only_what_a_killed_command_left_is_removed(tmp_path, temporary):
    out = tmp_path / "out"
    names = ("notes.partial", ".notes.partial", ".notes.deadbeef.partial")
    users = [put(out / name, "mine") for name in names]
    users += [put(temporary / name / "x", "mine") for name in ("conformance-abcd1234", "other")]

    def later_run():
        assert conformance("compare", "smoke", "smoke", "--out", out).returncode == 0

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, out / "x"], cwd=CLONE, **pipes) as holder:
        folder, partial = (tmp_path / holder.stdout.readline().strip() for _ in range(2))
        later_run()
        assert (folder / "inner").exists()
        assert partial.exists()
        holder.kill()
    users.append(shutil.copytree(folder, temporary / "conformance-kept", symlinks=True))
    later_run()
    assert not folder.exists()
    assert not partial.exists()
    assert all(path.exists() for path in users)
    assert len(list(temporary.iterdir())) == 3


def test_a_folder_outlasts_another_in_the_same_process(temporary):
    with scratch_folder() as first:
        with scratch_folder():
            pass
        assert list(temporary.iterdir()) == [first]
    assert not first.exists()


def test_the_longest_name_can_be_written(tmp_path):
    write_atomically(path := tmp_path / ("x" * 255), b"whole")
    assert path.read_bytes() == b"whole"
