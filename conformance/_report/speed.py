"""Timings as tables of text, which the terminal, Markdown and HTML all show."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from conformance._core.text import one_line
from conformance._io.results.result import Result, distinct
from conformance._io.results.timing import Timing
from conformance._report.overview import align

_NAMED_OPERATORS = 3
_NAME_LENGTH = 40


class Table(NamedTuple):
    title: str
    rows: list[list[str]]
    """The first has the headings."""
    timings: list[Timing]


def tables(results: Iterable[Result]) -> Iterator[Table]:
    groups: dict[tuple[str, str, str], list[Timing]] = {}
    for result in results:
        if x := result.timing:
            groups.setdefault((x.workload, x.setting, result.command), []).append(x)
    for (workload, setting, _), timings in groups.items():
        rows = [_cells(x) for x in timings]
        headings = [key for key in rows[0] if any(row[key] for row in rows)]
        cells = [[row[key] for key in headings] for row in rows]
        yield Table(f"{workload}: {setting}", [headings, *cells], timings)


def describe_speed(results: list[Result]) -> str:
    parts = []
    for table in tables(results):
        lines = align([[one_line(cell) for cell in row] for row in table.rows])
        lines += [one_line(line) for x in table.timings for line in _remarks(x)]
        parts.append("\n  ".join([one_line(table.title), *lines]))
    changes = (x.timing.change for x in results if x.timing)
    if differences := distinct(x.differences for x in changes if x):
        parts.append(one_line(f"since the baseline: {'; '.join(differences)}"))
    return "\n\n".join(parts)


def describe_untimed(results: list[Result]) -> str:
    """Workloads that share a reason share a line."""
    reasons: dict[tuple[str, str], list[str]] = {}
    for x in results:
        for text in [x.text] * (x.status == "skipped") + x.notices:
            reasons.setdefault((x.target, text), []).append(x.recipe.partition(",")[0])
    lines = [
        f"{target} ({', '.join(dict.fromkeys(names))}): {text}"
        for (target, text), names in reasons.items()
    ]
    return "\n".join([*lines, *distinct([x.message] for x in results)])


def duration(seconds: float) -> str:
    unit, factor = next(x for x in (("s", 1), ("ms", 1e3), ("us", 1e6)) if _fits(seconds, x[1]))
    scaled = seconds * factor
    return f"{scaled:.{(abs(scaled) < 100) + (abs(scaled) < 10)}f} {unit}"


def _fits(seconds: float, factor: float) -> bool:
    return abs(seconds) * factor >= 1 or factor == 1e6


def _cells(x: Timing) -> dict[str, str]:
    low, high = x.quartile_seconds
    since = ""
    if change := x.change:
        since = f"{change.word}, {x.median_seconds / change.median_seconds - 1:+.0%}"
        since += f"; memory {x.peak_memory_bytes / change.peak_memory_bytes - 1:+.0%}"
    return {
        "target": x.contender,
        "median": duration(x.median_seconds),
        "spread": f"{(high - low) / x.median_seconds:.1%}",
        "ratio": f"{x.ratio:.2f}",
        "calls": str(len(x.samples)),
        "compile": f"{x.compile_seconds:.2f} s",
        "memory": _mebibytes(x.peak_memory_bytes),
        "on the device": _mebibytes(x.device_memory_bytes) if x.device_memory_bytes else "",
        "since the baseline": since,
    }


def _remarks(timing: Timing) -> Iterator[str]:
    if named := timing.operators[:_NAMED_OPERATORS]:
        times = (f"{x.name[:_NAME_LENGTH]} {duration(x.seconds)}" for x in named)
        yield f"{timing.contender}: {', '.join(times)}"
    if timing.change and timing.change.operators:
        moves = (
            f"{k[:_NAME_LENGTH]} {'+' * (x > 0)}{duration(x)}" for k, x in timing.change.operators
        )
        yield f"{timing.contender}, since the baseline: {', '.join(moves)}"


def _mebibytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"
