"""An earlier benchmark's figures, and what has changed since."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from conformance._core.errors import CannotJudge
from conformance._io.files import read_json
from conformance._io.results.timing import Change, Timing, Trend
from conformance._report.collect import collect

FORMAT = 1
_MOST_BYTES = 2**26
_LEAST_CHANGE = 1.05
_MOST_OPERATORS = 3
_FIX = "A baseline is what `conformance bench` prints with --json, or writes with --html."


class _Document(msgspec.Struct):
    format: int
    timings: list[Timing]


class Baseline:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() in (".html", ".htm", ".xml"):
            timings = [x.timing for x in collect([path], []) if x.timing]
        else:
            timings = read_json(path, _Document, FORMAT, _FIX, _MOST_BYTES).timings
        if not timings:
            raise CannotJudge(f"{path} holds no timings. {_FIX}")
        self._timings = {timing.key: timing for timing in timings}

    def compare(self, timings: list[Timing]) -> list[str]:
        """Give each its `change`. Return what should be said of those that have none."""
        for timing in timings:
            old = self._timings.get(timing.key)
            timing.change = _change(old, timing) if old else None
        lacking = [x for x in timings if not x.change]
        if len(lacking) < len(timings):
            return [f"the baseline lacks {x.workload} on {x.contender}" for x in lacking]
        held = (_listed(own) for own in zip(*self._timings, strict=True))
        return ["the baseline has none of these. It has {}; on {}; with {}".format(*held)]


def _listed(texts: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(texts))


def _change(old: Timing, new: Timing) -> Change:
    word = _word(old, new)
    return Change(
        word,
        old.median_seconds,
        old.compile_seconds,
        old.peak_memory_bytes,
        list(_differences(old.environment, new.environment)),
        _moves(old, new) if word in ("slower", "faster") else [],
    )


def _word(old: Timing, new: Timing) -> Trend:
    quick, slow = sorted((old, new), key=lambda x: x.median_seconds)
    if slow.median_seconds <= _LEAST_CHANGE * quick.median_seconds:
        return "same"
    if slow.quartile_seconds[0] <= quick.quartile_seconds[1]:
        return "unclear"
    return "slower" if slow is new else "faster"


def _differences(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for key in (x for x in old | new if old.get(x) != new.get(x)):
        yield f"{key} was {old.get(key, 'unset')}, is {new.get(key, 'unset')}"


def _moves(old: Timing, new: Timing) -> list[tuple[str, float]]:
    before, now = ({x.name: x.seconds for x in side.operators} for side in (old, new))
    moves = [(name, now.get(name, 0.0) - before.get(name, 0.0)) for name in before | now]
    return sorted(moves, key=lambda move: -abs(move[1]))[:_MOST_OPERATORS] if before and now else []
