"""What `doctor` asks of each framework's interpreter."""

import subprocess
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from conformance._core.contract import Adapter, Environment
from conformance._core.errors import CannotJudge
from conformance._engine.workers.process import absent, describe_start_failure, run_worker, unwrap
from conformance._engine.workers.settings import Settings
from conformance._io.leftovers import scratch_folder

Answers = dict[str, Environment | CannotJudge]
"""By mode."""

_LOCATE = """\
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
print(getattr(importlib.util.find_spec(sys.argv[1]), "origin", None) or "")
"""


def probe(adapters: Iterable[Adapter], settings: Settings) -> list[Answers]:
    """Import each framework, and ask what each of its modes would run on."""
    stop = threading.Event()
    with ThreadPoolExecutor(settings.workers) as threads:
        try:
            return list(threads.map(partial(_probe, settings, stop), adapters))
        finally:
            stop.set()


def locate(adapter: Adapter, settings: Settings) -> Path:
    """Where the framework would be imported from."""
    command = [settings.interpreter(adapter), "-c", _LOCATE, adapter.requires]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=settings.timeout
        )
    except OSError as error:
        raise CannotJudge(f"{command[0]} {describe_start_failure(error)}") from None
    except subprocess.TimeoutExpired:
        raise CannotJudge(f"{command[0]} does not answer. Correct --python.") from None
    if done.returncode:
        last = (done.stdout + done.stderr).strip().rpartition("\n")[2]
        raise CannotJudge(f"{command[0]} exited with status {done.returncode}: {last}")
    if not (origin := "".join(done.stdout.splitlines()[-1:])):
        raise absent(adapter, settings)
    return Path(origin).parent


def _probe(settings: Settings, stop: threading.Event, adapter: Adapter) -> Answers:
    modes = [target.mode for target in adapter.targets]
    job = {"modes": modes, "device": settings.device}
    with scratch_folder() as folder:
        try:
            outcomes = run_worker(adapter, job, folder, settings, stop, lambda _: None)
        except CannotJudge as error:
            return dict.fromkeys(modes, error)
        found: Answers = {}
        for mode, outcome in outcomes.items():
            try:
                found[mode] = Environment(**unwrap(outcome, adapter, folder, settings))
            except CannotJudge as error:
                found[mode] = error
        return found
