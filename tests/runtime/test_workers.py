import signal
import subprocess
import sys
import time

import psutil
import pytest

from conformance._core.errors import CannotJudge, Skipped
from conformance._io.targets import REFERENCE, find_target
from conformance._runtime import settings as settings_module
from conformance._runtime.settings import make_settings
from support import CLONE, COMMAND, conformance, shell_script

TORCH = find_target("torch_dynamic").adapter
ONE_TEST = ("test", "-k", "gpt2 and meaning")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("echo its last words; kill -SEGV $$", "crashed with SIGSEGV"),
        ("echo its last words; kill -KILL $$", "was killed (SIGKILL)"),
        ("echo its last words; exit 0", "exited with status 0 and no result"),
        ("echo its last words; sleep 100", "hung: no progress for 2 s"),
    ],
)
def test_a_worker_that_fails_has_its_own_message(tmp_path, body, message):
    python = shell_script(tmp_path / "python", body)
    flags = ("--python", f"torch={python}", "--worker-timeout", 2)
    result = conformance(*ONE_TEST, "-m", "torch_dynamic", *flags)
    assert result.returncode == 2
    assert message in result.stdout
    assert "| its last words" in result.stdout


def test_the_other_targets_go_on(tmp_path):
    python = shell_script(tmp_path / "python", "exit 3")
    result = conformance(*ONE_TEST, "-m", "torch_dynamic or reference", f"--python=torch={python}")
    assert result.returncode == 2
    assert "1 failed, 1 passed" in result.stdout


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_suite(tmp_path, monkeypatch, ending):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    flags = ["-k", "classic", "--update-golden", "--golden-dir", str(tmp_path / "golden")]
    with subprocess.Popen(
        [*COMMAND, "test", "-m", "reference", *flags],
        cwd=CLONE,
        stdout=subprocess.DEVNULL,
        # A test run in the background of a shell inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as suite:
        wait_until(lambda: list(scratch.rglob("progress.txt")))
        workers = psutil.Process(suite.pid).children(recursive=True)
        suite.send_signal(ending)
    assert workers
    assert suite.returncode != 0
    wait_until(lambda: all(map(has_ended, workers)))
    assert not list(scratch.rglob("outcome"))
    assert not (tmp_path / "golden").exists()
    assert ending == signal.SIGKILL or not list(scratch.iterdir())


def test_the_interpreter_is_the_setting_then_this_one_then_toxs(tmp_path, monkeypatch):
    monkeypatch.delenv("CONFORMANCE_PYTHON_TORCH", raising=False)
    monkeypatch.setattr(settings_module, "CHECKOUT", tmp_path)
    monkeypatch.setattr(settings_module, "is_installed", lambda module: module == "numpy")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Skipped, match="pip install"):
        make_settings().interpreter(TORCH)
    (tmp_path / ".tox/torch/bin").mkdir(parents=True)
    tox = shell_script(tmp_path / ".tox/torch/bin/python", "")
    assert make_settings().interpreter(TORCH) == str(tox)
    assert make_settings().interpreter(REFERENCE.adapter) == sys.executable
    monkeypatch.setenv("CONFORMANCE_PYTHON_TORCH", str(shell_script(tmp_path / "a", "")))
    assert make_settings().interpreter(TORCH) == str(tmp_path / "a")
    flag = f"torch={shell_script(tmp_path / 'b', '')}"
    assert make_settings([flag]).interpreter(TORCH) == str(tmp_path / "b")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pythons": ["/usr/bin/python"]}, "FRAMEWORK=PATH"),
        ({"pythons": ["padle=python"]}, "Did you mean `paddle`"),
        ({"pythons": ["torch=/no/such/python"]}, "not an executable"),
        ({"device": "gpu"}, "use cpu, cuda or cuda:N, or a vendor"),
        ({"device": "npu:one"}, "use cpu, cuda or cuda:N, or a vendor"),
        ({"threads": 0}, "above zero"),
    ],
)
def test_bad_settings_name_the_fix(given, message):
    with pytest.raises(CannotJudge, match=message):
        make_settings(**given)


@pytest.mark.parametrize(("workers", "threads"), [(None, 4), (1, 8), (2, 4), (5, 4)])
def test_a_known_number_of_workers_share_all_real_cores(monkeypatch, workers, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("conformance._runtime.settings._cores", lambda: 16)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    assert make_settings(workers=workers).threads == threads
    assert make_settings(threads=3, workers=workers).threads == 3


@pytest.mark.parametrize(
    ("words", "threads"),
    [
        ("run smoke --out o --target reference", 8),
        ("run smoke --out o --target reference --target torch_dynamic", 4),
        ("diagnose smoke --target reference", 4),
        ("diagnose smoke --target torch_dynamic --model port:build", 8),
    ],
)
def test_workers_that_compute_alone_get_all_cores(monkeypatch, command, words, threads):
    def stop(settings, _progress):
        raise CannotJudge(f"{settings.threads} threads")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("conformance._runtime.settings._cores", lambda: 16)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("conformance._training.pool.Pool", stop)
    assert command(*words.split()) == (2, f"error: {threads} threads\n")
