"""``python -m benchmarks.ports``."""

import re
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import click

from benchmarks.ports.catalogue import PORTS, SLIPS
from benchmarks.ports.trial import diagnose
from benchmarks.ports.zoos import ARCHITECTURES, SELF_CHECKED, across_zoos, against_itself

_Trials = dict[str, Callable[[], dict[str, Any]]]


@click.command()
@click.argument("part", type=click.Choice(["right", "slips", "zoos", "selves"]))
@click.argument("only", nargs=-1)
@click.option("--seeds", default=1, show_default=True, help="of each right port")
@click.option("--jobs", default=2, show_default=True, help="checks at a time")
def main(part: str, only: tuple[str, ...], seeds: int, jobs: int) -> None:
    """Check the right ports, their planted slips, two model zoos, or models against themselves."""
    trials = {k: x for k, x in _trials(part, seeds).items() if not only or k.split()[0] in only}
    scores = []
    with ThreadPoolExecutor(jobs) as threads:
        for name, result in zip(trials, threads.map(lambda x: x(), trials.values()), strict=True):
            findings = result.get("findings", [])
            score = _score(name, findings) if part == "slips" else [result.get("conforms", False)]
            doubts = (x["doubt"] for x in result.get("verdicts", ()))
            words = result.get("verdict"), result.get("error"), *doubts, *_described(findings[:4])
            click.echo(f"{name} {list(map(int, score))}: " + "\n    ".join(filter(None, words)))
            scores.append(score)
    labels = ("caught", "placed", "explained") if part == "slips" else ("conform",)
    totals = list(map(sum, zip(*scores, strict=True)))
    click.echo(", ".join(f"{n} of {len(scores)} {x}" for n, x in zip(totals, labels, strict=False)))
    sys.exit(part != "zoos" and min(totals[:2], default=0) < len(scores))


def _trials(part: str, seeds: int) -> _Trials:
    if part == "right":
        return {
            f"{name} {mode} {seed}": partial(
                diagnose, f"{x.framework}_{mode}", x.functions, f"--seed={seed}"
            )
            for seed in range(1, seeds + 1)
            for name, x in PORTS.items()
            for mode in ("dynamic", "static")
        }
    if part == "slips":
        own = partial(diagnose, "paddle_dynamic")
        return {k: partial(own, PORTS[x.port].functions, planted=[k]) for k, x in SLIPS.items()}
    if part == "zoos":
        return {
            f"{name} in {port}": partial(across_zoos, name, port)
            for name in ARCHITECTURES
            for port in ("paddle", "torch")
        }
    return {name: partial(against_itself, name) for name in SELF_CHECKED}


def _score(name: str, findings: list[dict[str, Any]]) -> list[bool]:
    """By the first finding."""
    placed = bool(findings and re.fullmatch(SLIPS[name].where, findings[0]["where"]))
    return [bool(findings), placed, placed and SLIPS[name].cause in findings[0]["cause"]]


def _described(findings: list[dict[str, Any]]) -> Iterable[str]:
    return (f"{x['where']}, {x['phase']} ({x['context']}): {x['cause']}" for x in findings)


if __name__ == "__main__":
    main()
