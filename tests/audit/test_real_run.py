"""With --every, the script runs as under python: its names, its signals and its own errors."""

import json
import os
import signal
import subprocess
import sys
import zipapp
from functools import cache

import psutil
import pytest

from benchmarks.audit.trial import audits
from support import CLONE, COMMAND, conformance, python_for

AUDIT = [*COMMAND, "audit", "--every", "2", "--python"]
LOOKS_AROUND = """\
import atexit, os, pickle, sys
import secrets, string
class Net: pass
print(sorted(globals()), __name__, __file__, __package__, type(__loader__).__name__)
print(sys.argv, sys.orig_argv[1:], sys.path[0], __spec__ and __spec__.name, "numpy" in sys.modules)
print(getattr(secrets, "TOKEN", None), getattr(string, "TOKEN", None), input())
print(os.read(int(sys.argv[-1]), 9))
atexit.register(lambda: print(pickle.dumps(Net())))
sys.excepthook = lambda kind, error, trace: print("saved after", error, trace.tb_frame.f_lineno > 0)
raise KeyError("mine")
"""


@pytest.mark.parametrize(
    "words", [["app/__main__.py"], ["./link.py"], ["-m", "app"], ["app"], ["app.pyz"]], ids=str
)
def test_the_script_sees_what_it_sees_under_python(tmp_path, words):
    (app := tmp_path / "app").mkdir()
    (app / "__main__.py").write_text(LOOKS_AROUND)
    for name in ("secrets", "string"):
        (app / f"{name}.py").write_text("TOKEN = 'mine'")
    (tmp_path / "link.py").symlink_to(app / "__main__.py")
    zipapp.create_archive(app)

    def output(*command):
        with (app / "secrets.py").open() as inherited:
            os.dup2(inherited.fileno(), 99)
        options = {"input": "typed", "text": True, "capture_output": True, "pass_fds": [99]}
        result = subprocess.run([*command, *words, "-x", "99"], cwd=tmp_path, **options)
        os.close(99)
        return result.stdout

    expected = output(sys.executable)
    assert "saved after 'mine'" in expected
    assert output(*AUDIT, sys.executable) == expected


def test_the_audit_has_the_standard_modules_while_the_script_has_its_own(tmp_path):
    for name in ("secrets", "pstats"):
        (tmp_path / f"{name}.py").write_text("TOKEN = 'mine'")
    (tmp_path / "train.py").write_text(
        "import secrets\nimport torch\nimport pstats\nassert secrets.TOKEN == pstats.TOKEN\n"
        "assert __import__('secrets') is secrets\n"
        "torch.ones(2, requires_grad=True).square().sum().backward()"
    )
    result = conformance("audit", "--python", python_for("torch"), "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


SAVES = """\
import signal, sys, time
received = []
signal.signal(int(sys.argv[1]), lambda number, frame: received.append(number))
print("ready", flush=True)
while not received:
    time.sleep(0.01)
time.sleep(1.5)
print("saved after", len(received))
"""


def to_each_process(pid, number):
    for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
        process.send_signal(number)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGUSR1),
        (to_each_process, signal.SIGUSR1),
        pytest.param(os.kill, signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(os.killpg, signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(os.killpg, signal.SIGHUP, marks=pytest.mark.slow),
    ],
)
def test_a_signal_reaches_the_script_once_and_its_save_is_waited_for(tmp_path, send, number):
    (tmp_path / "train.py").write_text(SAVES)
    words = [*AUDIT, sys.executable, "train.py", str(int(number))]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    # A shell may have started the tests with Ctrl-C ignored.
    options["preexec_fn"] = lambda: signal.signal(number, signal.SIG_DFL)
    with subprocess.Popen(words, cwd=tmp_path, **options) as audit:
        assert audit.stdout.readline() == "ready\n"
        while len(psutil.Process(audit.pid).children()) < 2:
            assert audit.poll() is None
        send(audit.pid, number)
        assert audit.communicate(timeout=60)[0] == "saved after 1\n"


def test_a_handler_that_raises_during_a_judgement_reaches_the_script(audit, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import signal, torch\n"
        "from conformance._audit.worker.calls import CallJudge\n"
        "def preempt(*_): raise TimeoutError\n"
        "signal.signal(signal.SIGUSR1, preempt)\n"
        "x, judge = torch.ones(2, requires_grad=True), CallJudge.judge\n"
        "x.square().sum().backward()\n"
        "CallJudge.judge = lambda *x, **y: (signal.raise_signal(signal.SIGUSR1), judge(*x, **y))\n"
        "try:\n    x.square()\nexcept TimeoutError:\n    print('saved')\n"
    )
    result = audit("--every", 1, script)
    assert (result["output"], result["verdict"]) == ("saved\n", "conforms")


BROKEN = CLONE / "tests" / "scripts" / "broken_audit.py"
TORCH, SHARED = "conformance_torch._audit", "conformance._audit.worker"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
FUNCTIONS = f"{SHARED}.functions"
BUGS = [
    *(
        ("torch", name)
        for name in (
            f"{TORCH}.calls:OperatorCall",
            f"{TORCH}.operators:OperatorCall.returned",
            f"{TORCH}.calls:Gradients",
            f"{TORCH}.gradients:layout_of",
            f"{TORCH}.gradients:Gradients.finish",
            f"{TORCH}.custom:Tape",
            f"{TORCH}.custom:Reruns",
            f"{TORCH}:note_unseen",
            f"{TORCH}.scaling:coarsest",
            f"{TORCH}.optimizers:_rule",
            f"{SHARED}.auditor:Audit.end_step",
            f"{SHARED}.calls:CallJudge.judge",
            f"{SHARED}.updates:UpdateJudge.step",
        )
    ),
    *(
        pytest.param(framework, name, marks=[] if "Invocation" in name else [pytest.mark.slow])
        for framework in ("paddle", "oneflow")
        for name in (
            f"{FUNCTIONS}.follower:Invocation",
            f"{FUNCTIONS}.follower:Link",
            f"{FUNCTIONS}.regions:Link",
            f"{FUNCTIONS}.gradients:Gradients._see",
            f"{FUNCTIONS}.gradients:Gradients._settle",
            f"{SHARED}.updates:UpdateJudge.rescaling",
            f"{SHARED}.updates:UpdateJudge.step",
        )
    ),
]


@cache
def bare_output(framework):
    words = [python_for(framework), BROKEN, framework]
    return subprocess.check_output(words, text=True, env=os.environ | ONE_THREAD)


@pytest.mark.parametrize(("framework", "name"), BUGS)
def test_a_bug_in_the_audit_leaves_the_training_as_it_is(audit, framework, name):
    expected = bare_output(framework)
    if framework == "torch":
        result = audit("--every", 1, BROKEN, framework, name)
    else:
        with audits(framework) as other:
            result = other("--every", 1, BROKEN, framework, name)
    assert result["output"] == expected, result["stderr"]
    assert (result["verdict"], result["statuses"], result.get("error")) == (
        "inconclusive",
        [2],
        None,
    )
    assert "no fault of the script: LookupError: a planted bug" in result["doubt"]


def test_a_generator_of_parameters_reaches_paddles_clipping_as_it_is(tmp_path):
    """Paddle uses it up for the norm, and then clips nothing."""
    (script := tmp_path / "train.py").write_text(
        BROKEN.read_text().replace("list(trained) if is_paddle else ", "")
    )
    words, environment = [python_for("paddle"), script, "paddle"], os.environ | ONE_THREAD
    with audits("paddle") as audit:
        result = audit("--every", 1, *words[1:])
    assert result["output"] == subprocess.check_output(words, text=True, env=environment)
    assert result["findings"][0]["operator"].endswith("clip_grad_norm_")


def test_a_bug_in_the_audit_ends_a_dry_run_as_inconclusive(audit):
    result = audit(BROKEN, "torch", f"{SHARED}.auditor:Audit.end_step")
    assert (result["verdict"], result.get("error")) == ("inconclusive", None)
    assert "at step 2, the audit's own code failed" in result["doubt"]


@pytest.mark.parametrize("name", ["session:save_message", "auditor:Audit.summary"])
def test_a_result_that_cannot_be_stored_is_not_blamed_on_the_script(audit, name):
    result = audit("--every", 1, BROKEN, "torch", f"{SHARED}.{name}")
    assert result["output"] == bare_output("torch")
    assert (result["verdict"], result.get("error")) == ("inconclusive", None)
    assert "no fault of the script" in result["doubt"]


def test_a_framework_that_cannot_be_followed_is_still_imported(tmp_path):
    (tmp_path / "oneflow.py").write_text("")
    (tmp_path / "train.py").write_text("import oneflow\nopen('last.pt', 'w')")
    words = ["--json", "--every", 1, "--python", sys.executable, "train.py"]
    result = json.loads(conformance("audit", *words, cwd=tmp_path).stdout)
    assert (tmp_path / "last.pt").exists()
    assert (result["verdict"], result.get("error")) == ("inconclusive", None)
    assert "no fault of the script" in result["doubt"]


def test_the_scripts_own_error_in_a_call_is_its_own_and_may_be_caught(audit, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\nx = torch.ones(2, requires_grad=True)\nx.square().sum().backward()\n"
        "try:\n    x + torch.ones(3)\nexcept RuntimeError:\n    print('caught')\n"
        "x @ torch.ones(3)"
    )
    result = audit("--every", 1, script)
    assert result["output"] == "caught\n"
    assert "train.py raised RuntimeError" in result["error"]


def test_a_secret_argument_is_in_no_report(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nraise ValueError(sys.argv[1:])")
    reports = {"--report": "r.html", "--junit": "r.xml", "--markdown": "r.md"}
    options = ["--json", "--python", sys.executable, *(x for y in reports.items() for x in y)]
    for against in ([], ["--against", "train.py --api-key=hf_trusted123"]):
        words = [*options, *against, "train.py", "--hf-token", "hf_audited123"]
        texts = [conformance("audit", *words, cwd=tmp_path).stdout]
        texts += [(tmp_path / name).read_text() for name in reports.values()]
        for text in texts:
            assert "***" in text.replace("\\", "")
            assert "hf_" not in text
