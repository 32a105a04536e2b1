"""Running a job to its end, and turning its outcome into a result or an error."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from conformance._core.contract import Adapter
from conformance._core.errors import CannotJudge, Skipped, WorkerFailed
from conformance._engine.workers.group import ProcessGroup, describe_ending, rank_folder
from conformance._engine.workers.settings import Settings, missing
from conformance._worker.serve import OUTCOME, Job

_POLL_SECONDS = 0.02
_LOG_LINES = 40


def run_worker(
    adapter: Adapter,
    job: Job,
    folder: Path,
    settings: Settings,
    stop: threading.Event,
    report: Callable[[str], None],
) -> Any:
    """Return the job's result. A folder that already holds an outcome is not run again."""
    path = folder / OUTCOME
    if not path.exists():
        try:
            crew = ProcessGroup(adapter, job, folder, settings)
        except OSError as error:
            outcome: Job = {"died": describe_start_failure(error)}
        else:
            with closing(crew):
                outcome = _supervise(crew, folder, settings, stop, report)
                outcome = outcome if "result" in outcome else crew.fault() or outcome
        path.write_text(json.dumps(outcome), encoding="utf-8")
    return unwrap(json.loads(path.read_text(encoding="utf-8")), adapter, folder, settings)


def unwrap(outcome: Job, adapter: Adapter, folder: Path, settings: Settings) -> Any:
    match outcome:
        case {"result": result}:
            return result
        case {"missing": _}:
            raise absent(adapter, settings)
        case {"unavailable": reason}:
            raise Skipped(reason)
        case {"refused": reason}:
            raise CannotJudge(reason)
    what = f"raised {outcome['raised']}" if "raised" in outcome else outcome["died"]
    rank = outcome.get("rank", 0)
    who = "the worker"
    if rank or rank_folder(folder, 1).exists():
        # Rank 0 waits for whichever hangs.
        who = "some rank" if what.startswith("hung") else f"rank {rank}"
    lines = tail(rank_folder(folder, rank) / "log.txt", _LOG_LINES)
    log = "".join(f"\n  | {line}" for line in lines)
    raise WorkerFailed(
        f"{who} {what}\n  during  {stage(folder)}\n  python  {settings.interpreter(adapter)}"
        + (f"\n  its last output:{log}" if log else "")
    )


def absent(adapter: Adapter, settings: Settings) -> CannotJudge:
    """An error if the user named the interpreter, and else a skip."""
    if adapter.name not in settings.pythons:
        return missing(adapter)
    return CannotJudge(
        f"{settings.pythons[adapter.name]} has no {adapter.requires}. Install it there, or correct "
        f"--python or CONFORMANCE_PYTHON_{adapter.name.upper()}."
    )


def describe_start_failure(error: OSError) -> str:
    return f"could not start: {error.strerror}. Correct --python."


def describe_hang(settings: Settings) -> str:
    return (
        f"hung: no progress for {settings.timeout:g} s. If it is only slow, raise --worker-timeout."
    )


def _supervise(
    crew: ProcessGroup,
    folder: Path,
    settings: Settings,
    stop: threading.Event,
    report: Callable[[str], None],
) -> Job:
    path, worker = folder / OUTCOME, crew.processes[0]
    led = settings.launch and settings.launch.rank
    last, since = "", time.monotonic()
    while worker.poll() is None and not path.exists():
        if stop.wait(_POLL_SECONDS):
            raise CannotJudge("interrupted.")
        if (now := stage(folder)) != last:
            last, since = now, time.monotonic()
            report(now)
        if not led and time.monotonic() - since > settings.timeout:
            return {"died": describe_hang(settings)}
    if path.exists():
        return dict(json.loads(path.read_text(encoding="utf-8")))
    return {"died": describe_ending(worker.returncode)}


def stage(folder: Path) -> str:
    return "".join(tail(folder / "progress.txt", 1)) or "start-up"


def tail(path: Path, lines: int) -> list[str]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200 * max(lines, 10)))
        return file.read().decode(errors="replace").splitlines()[-lines:]
