"""Starting one worker, watching it, and making sure that it ends."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance._contract import Adapter
from conformance._errors import CannotJudge, Skipped, WorkerFailed
from conformance._workers.serve import Job
from conformance._workers.settings import Settings, missing

_POLL_SECONDS = 0.05
_LOG_LINES = 40
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def run_worker(
    adapter: Adapter,
    job: Job,
    folder: Path,
    settings: Settings,
    stop: threading.Event,
    report: Callable[[str], None],
) -> Any:
    """Return the job's result. A folder that already holds an outcome is not run again."""
    outcome = folder / "outcome.json"
    if not outcome.exists():
        write_job(adapter, job, folder)
        ending = _supervise(settings.interpreter(adapter), folder, settings, stop, report)
        if not outcome.exists():
            outcome.write_text(json.dumps({"died": ending}), encoding="utf-8")
    return unwrap(json.loads(outcome.read_text(encoding="utf-8")), adapter, folder, settings)


def write_job(adapter: Adapter, job: Job, folder: Path) -> None:
    modules = ("conformance", adapter.module, job.get("entry", adapter.module), *adapter.operators)
    packages = {name: _location(name) for name in (module.split(".")[0] for module in modules)}
    job = job | {"module": adapter.module, "requires": adapter.requires, "packages": packages}
    (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")


def unwrap(outcome: Job, adapter: Adapter, folder: Path, settings: Settings) -> Any:
    match outcome:
        case {"result": result}:
            return result
        case {"missing": module} if adapter.name in settings.pythons:
            raise CannotJudge(
                f"{settings.pythons[adapter.name]} has no {module}. Install it there, or correct "
                f"--python or CONFORMANCE_PYTHON_{adapter.name.upper()}."
            )
        case {"missing": _}:
            raise missing(adapter)
        case {"unavailable": reason}:
            raise Skipped(reason)
        case {"refused": reason}:
            raise CannotJudge(reason)
    what = f"raised {outcome['raised']}" if "raised" in outcome else outcome["died"]
    log = "".join(f"\n  | {line}" for line in tail(folder / "log.txt", _LOG_LINES))
    raise WorkerFailed(
        f"the worker {what}\n  during  {stage(folder)}\n  python  {settings.interpreter(adapter)}"
        + (f"\n  its last output:{log}" if log else "")
    )


def start_process(
    python: str, folder: Path, settings: Settings, descriptors: tuple[int, ...] = ()
) -> subprocess.Popen[bytes]:
    environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(settings.threads))
    environment |= {"NVIDIA_TF32_OVERRIDE": "0", "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    # With an arena for each of an executor's threads, glibc keeps gigabytes that were freed.
    environment.setdefault("MALLOC_ARENA_MAX", "1")
    if "PYTHONPATH" in environment:
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(x) for x in entries if x)
    with (folder / "log.txt").open("wb") as log:
        return subprocess.Popen(
            [python, "-B", str(Path(__file__).with_name("boot.py")), str(folder)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=environment,
            pass_fds=descriptors,
            start_new_session=True,
        )


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """The group holds the worker's own children too, such as compilers."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def describe_start_failure(error: OSError) -> str:
    return f"could not start: {error.strerror}. Correct --python."


def describe_hang(settings: Settings) -> str:
    return (
        f"hung: no progress for {settings.timeout:g} s. If it is only slow, raise --worker-timeout."
    )


def _supervise(
    python: str,
    folder: Path,
    settings: Settings,
    stop: threading.Event,
    report: Callable[[str], None],
) -> str:
    try:
        process = start_process(python, folder, settings)
    except OSError as error:
        return describe_start_failure(error)
    with process:
        try:
            last, since = "", time.monotonic()
            while process.poll() is None:
                if stop.wait(_POLL_SECONDS):
                    raise CannotJudge("interrupted.")
                if (now := stage(folder)) != last:
                    last, since = now, time.monotonic()
                    report(now)
                if time.monotonic() - since > settings.timeout:
                    return describe_hang(settings)
            return describe_ending(process.returncode)
        finally:
            kill_group(process)


def describe_ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL). If nobody killed it, it ran out of memory."
    if status == -signal.SIGTERM:
        return "was killed (SIGTERM)."
    if status < 0:
        return f"crashed with {signal.Signals(-status).name}."
    return f"crashed: it exited with status {status} and no result."


def _location(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return spec.origin if spec else None


def stage(folder: Path) -> str:
    return "".join(tail(folder / "progress.txt", 1)) or "start-up"


def tail(path: Path, lines: int) -> list[str]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200 * max(lines, 10)))
        return file.read().decode(errors="replace").splitlines()[-lines:]
