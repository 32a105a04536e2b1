"""Running audits of scripts, one after another."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from conformance._engine.workers.settings import make_settings
from conformance._io.targets import find_target

SCRIPTS = Path(__file__).parent / "scripts"


def torch_python() -> str:
    return make_settings().interpreter(find_target("torch_dynamic").adapter)


@contextmanager
def audits(
    *preloaded: str, python: str = "", server: str = "forking"
) -> Iterator[Callable[..., dict[str, Any]]]:
    """Gives a function from a script and its arguments, after any --steps=N, to the result."""
    preloaded = preloaded if python else ("torch._dynamo", *preloaded)
    command = [python or torch_python(), "-m", f"benchmarks.audit.{server}", *preloaded]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with subprocess.Popen(command, cwd=SCRIPTS.parents[2], env=environment, **pipes) as process:

        def audit(*words: object) -> dict[str, Any]:
            assert process.stdin
            assert process.stdout
            print(json.dumps(list(map(str, words))), file=process.stdin, flush=True)
            return dict(json.loads(process.stdout.readline()))

        yield audit


def audits_of(framework: str) -> AbstractContextManager[Callable[..., dict[str, Any]]]:
    """For Paddle or OneFlow. The latter's threads do not survive a fork, so each run imports it."""
    python = make_settings().interpreter(find_target(f"{framework}_dynamic").adapter)
    return audits(*[framework] * (framework != "oneflow"), python=python)


def judged_share(result: dict[str, Any]) -> float:
    phases = result["coverage"].values()
    judged = sum(x["sharp"] + x["loose"] for x in phases)
    return float(judged / max(judged + sum(x["unjudged"] for x in phases), 1))
