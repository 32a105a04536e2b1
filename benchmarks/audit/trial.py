"""Running audits of scripts, one after another."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from conformance._io.targets import find_target
from conformance._runtime.settings import make_settings

SCRIPTS = Path(__file__).parent / "scripts"
HAS_GPU = Path("/dev/nvidiactl").exists()
Audit = Callable[..., dict[str, Any]]
# OneFlow's threads do not survive a fork, so each of its runs imports it.
_PRELOADED = {"torch": ["torch._dynamo"], "paddle": ["paddle"], "oneflow": []}


def python_of(framework: str) -> str:
    return make_settings().interpreter(find_target(f"{framework}_dynamic").adapter)


@contextmanager
def audits(framework: str = "torch", *preloaded: str) -> Iterator[Audit]:
    """Gives a function from the arguments of ``conformance audit`` to its JSON."""
    modules = [*_PRELOADED[framework], *preloaded]
    command = [python_of(framework), "-m", "benchmarks.audit.forking", *modules]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    # PyTorch's compiler imports Triton, which reads this only then.
    environment |= {} if HAS_GPU else {"TRITON_INTERPRET": "1"}
    with subprocess.Popen(command, cwd=SCRIPTS.parents[2], env=environment, **pipes) as process:

        def audit(*words: object, ranks: int = 1) -> dict[str, Any]:
            assert process.stdin
            assert process.stdout
            print(json.dumps([ranks, *map(str, words)]), file=process.stdin, flush=True)
            return dict(json.loads(process.stdout.readline()))

        yield audit


def judged_share(result: dict[str, Any]) -> float:
    phases = result["coverage"].values()
    judged = sum(x["sharp"] + x["loose"] for x in phases)
    return float(judged / max(judged + sum(x["unjudged"] for x in phases), 1))
