"""Many audits for the price of one import: ``python -m benchmarks.audit.forking MODULE...``.

It reads a JSON list from each line: a number of ranks, then arguments to ``conformance audit``.
It prints rank 0's result, with each rank's exit status and what the script printed. Each script is
a fork of this process, which has imported the modules.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn
from unittest.mock import patch

from conformance._audit import process
from conformance._audit.worker.script import ScriptService
from conformance._cli import main as command
from conformance._runtime import launcher


def _fork(action: Callable[[], None], environment: Mapping[str, str], *outputs: Path) -> int:
    if child := os.fork():
        return child
    _run_and_exit(action, environment, *map(_appending, outputs))


def _appending(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def _run_and_exit(
    action: Callable[[], None], environment: Mapping[str, str], *outputs: int
) -> NoReturn:
    status: Any = 1
    try:
        for number, descriptor in enumerate(outputs, 1):
            os.dup2(descriptor, number)
        with patch.dict(os.environ, environment, clear=True):
            action()
        status = 0
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _wait(child: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _serve(printed: int, command: list[str], environment: dict[str, str]) -> None:
    """In place of a new interpreter. The trusted command's output stays where it is."""
    folder = Path(command[-1])
    job = json.loads((folder / "job.json").read_text("utf-8"))
    outputs = [printed] if job.get("judging", True) else []
    _run_and_exit(ScriptService(job, folder).serve, environment, *outputs)


def _as_rank(words: list[str], printed: Path) -> None:
    sys.argv[1:] = ["audit", "--json", *words]
    with patch.object(process, "start_process", partial(_serve, _appending(printed))):
        command()


def audited(ranks: int, words: list[str]) -> dict[str, Any]:
    variables = launcher.local_variables(ranks) if ranks > 1 else [{}]
    port = {launcher.PORT_VARIABLE: launcher.local_variables(1)[0]["MASTER_PORT"]}
    with TemporaryDirectory() as name:
        output, errors, printed = (Path(name, x) for x in ("output", "errors", "printed"))
        printed.touch()
        children = [
            _fork(partial(_as_rank, words, printed), os.environ | port | own, output, errors)
            for own in variables
        ]
        found = {"statuses": list(map(_wait, children)), "stderr": errors.read_text("utf-8")}
        found["output"] = printed.read_text("utf-8")
        with suppress(ValueError):
            found |= json.loads(output.read_text("utf-8"))
        return found


def main() -> None:
    for module in ("conformance._audit.command", "conformance._report.text", *sys.argv[1:]):
        importlib.import_module(module)
    # An audit looks through all objects, which a fork would have to copy.
    gc.freeze()
    for line in sys.stdin:
        ranks, *words = json.loads(line)
        print(json.dumps(audited(ranks, words)), flush=True)


if __name__ == "__main__":
    main()
