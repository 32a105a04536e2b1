"""What `doctor` asks of each framework's interpreter."""

import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from conformance._core.contract import Adapter, Environment
from conformance._core.errors import CannotJudge
from conformance._io.leftovers import scratch_folder
from conformance._runtime.connection import (
    Connection,
    absent,
    describe_start_failure,
    worker_folder,
)
from conformance._runtime.settings import Settings
from conformance._runtime.worker.service import ProbeService

Answers = dict[str, Environment | CannotJudge]
"""By mode."""

_LOCATE = """\
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
print(getattr(importlib.util.find_spec(sys.argv[1]), "origin", None) or "")
"""


def probe(adapters: Iterable[Adapter], settings: Settings) -> list[Answers]:
    """Import each framework, and ask what each of its modes would run on."""
    started: list[Connection] = []
    with scratch_folder() as scratch, ThreadPoolExecutor(settings.workers) as threads:
        try:
            return list(threads.map(partial(_probe, settings, scratch, started), adapters))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            for connection in started:
                connection.kill()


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


def _probe(
    settings: Settings, scratch: Path, started: list[Connection], adapter: Adapter
) -> Answers:
    modes, folder = [x.mode for x in adapter.targets], worker_folder(scratch, adapter.name)
    found: Answers = {}
    try:
        with closing(Connection(adapter, ProbeService, {}, folder, settings)) as connection:
            started.append(connection)
            connection.introduce()
            for mode in modes:
                try:
                    found[mode] = Environment(**connection.call("", "environment", mode=mode))
                except CannotJudge as error:
                    found[mode] = error
    except CannotJudge as error:
        return dict.fromkeys(modes, error)
    return found
