"""``python -m benchmarks.audit``."""

import re
import sys
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

import click

from benchmarks.audit import functions, kernels
from benchmarks.audit.catalogue import CONTROLS, FAULTS, PUBLISHED, TRACED, UPSTREAM, VARIED
from benchmarks.audit.trial import HAS_GPU, SCRIPTS, audits, judged_share

_PARTS: dict[str, tuple[str, Collection[str]]] = {
    "faults": ("planted.py", FAULTS),
    "upstream": ("upstream.py", UPSTREAM),
    "avoided": ("upstream.py", [f"{x} avoided" for x in UPSTREAM]),
    "controls": ("planted.py", CONTROLS),
    "varied": ("varied.py", [x + dtype for x in VARIED for dtype in ("", " bfloat16")]),
    "published": ("published.py", PUBLISHED),
    "kernel-faults": ("triton_kernels.py", kernels.FAULTS),
    "kernel-controls": ("triton_kernels.py", [*kernels.CONTROLS, *kernels.UNTRIGGERED]),
    "liger": ("liger.py", [*kernels.LIGER, *(kernels.LIGER_ON_A_GPU if HAS_GPU else ())]),
    "float8": ("float8.py", ["tensorwise", "rowwise", "rowwise_with_gw_hp", "rowwise bfloat16"]),
    **functions.PARTS,
}


@click.command()
@click.argument("part", type=click.Choice(list(_PARTS)))
@click.argument("only", default="")
@click.option("--seeds", default=1, show_default=True)
@click.option("--jobs", default=2, show_default=True, help="audits at a time")
def main(part: str, only: str, seeds: int, jobs: int) -> None:
    """Audit scripts with planted faults, or right ones. ONLY is a pattern of their names."""
    script, names = _PARTS[part]
    cases = [f"{x} {seed}" for seed in range(seeds) for x in names if re.search(only, x)]
    faults, scores = names if isinstance(names, dict) else {}, []
    for case, (result, seconds) in zip(cases, _results(script, cases, jobs), strict=True):
        fault = faults.get(case.rpartition(" ")[0])
        scores.append(fault.score(result["findings"]) if fault else [_is_passed(case, result)])
        figures = f"{judged_share(result):.2%} judged, {seconds:.0f} s"
        click.echo(f"{case} {list(map(int, scores[-1]))}: {result['verdict']}, {figures}")
        for line in _remarks(result) if not all(scores[-1]) else ():
            click.echo(f"    {line}")
    labels = ("caught", "placed", "explained") if faults else ("without a false alarm",)
    totals = list(map(sum, zip(*scores, strict=True)))
    click.echo(", ".join(f"{n} of {len(scores)} {x}" for n, x in zip(totals, labels, strict=False)))
    sys.exit(min(totals[:2], default=0) < len(scores))


def _results(script: str, cases: list[str], jobs: int) -> Iterator[tuple[dict[str, Any], float]]:
    preloaded = ("transformers.modeling_utils", "timm") * (script == "published.py")
    framework = next((x for x in ("paddle", "oneflow") if script.startswith(x)), "torch")
    with ExitStack() as stack:
        idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(min(jobs, len(cases))):
            idle.put(stack.enter_context(audits(framework, *preloaded)))

        def one(case: str) -> tuple[dict[str, Any], float]:
            audit, start = idle.get(), time.perf_counter()
            try:
                return audit(SCRIPTS / script, *case.split()), time.perf_counter() - start
            finally:
                idle.put(audit)

        yield from stack.enter_context(ThreadPoolExecutor(jobs)).map(one, cases)


def _is_passed(case: str, result: dict[str, Any]) -> bool:
    if result["findings"] and (cause := TRACED.get(case.rpartition(" ")[0])):
        return all(cause in x["cause"] for x in result["findings"])
    return bool(result["verdict"] == "conforms")


def _remarks(result: dict[str, Any]) -> Iterator[str]:
    yield from filter(None, [result["doubt"]])
    for x in result["findings"][:4]:
        place = f"step {x['step']}, {x['phase']}, {x['where']}, {x['operator']} ({x['context']})"
        yield f"{place}: {x['error']}, allowed {x['allowed']}; {x['cause']}"


if __name__ == "__main__":
    main()
