"""A summary that fits a pull request's comment."""

import re

from conformance._io.results.result import Result, distinct, escaped
from conformance._report.overview import overview, severity
from conformance._report.speed import describe_speed

_MOST_CHARACTERS = 60_000
"""GitHub takes 65,536."""
_MOST_FAILURES, _MOST_LINES, _MOST_DIVERGENCES = 5, 12, 20
_MOST_SPEED_LINES = 100
_SIGNS = {"ok": "✅", "differs": "❌", "error": "⚠️", "inconclusive": "⚠️", "skipped": "⏭️"}


def render(results: list[Result]) -> str:
    results = list(map(escaped, results))
    seen = overview(results)
    head = [f"### {_SIGNS[seen.status]} {seen.verdict}", "", seen.counts, ""]
    head += _block(seen.coverage) if seen.coverage else []
    wrong = sorted((x for x in results if x.status not in ("ok", "skipped")), key=severity)
    for result in wrong[:_MOST_FAILURES]:
        head += _block(
            (result.message or f"{result.label}: {result.text}").splitlines()[:_MOST_LINES]
        )
    if len(wrong) > _MOST_FAILURES:
        head += [f"And {len(wrong) - _MOST_FAILURES} more.", ""]
    for result in [x for x in results if x.check == "compare"][:_MOST_FAILURES]:
        head += _block([*(f"{k:<25} {x}" for k, x in result.figures.items()), *result.notices])
    if speed := describe_speed(results):
        head += _block(speed.splitlines()[:_MOST_SPEED_LINES])
    labels = ["target", "version", *["machine"] * seen.several_machines, "recipe"]
    head += [_row([*labels, *map(_code, seen.checks)]), _row(["---"] * len(labels + seen.checks))]
    tail = [""]
    if divergences := distinct(x.divergences for x in results):
        tail += [f"<details><summary>Known divergences: {len(divergences)}</summary>", ""]
        tail += [*_block(divergences[:_MOST_DIVERGENCES]), "</details>", ""]
    room, rows = _MOST_CHARACTERS - len("\n".join(head + tail)), list[str]()
    for (target, version, machine, recipe), cells in seen.rows.items():
        names = map(_code, [target, version, *[machine] * seen.several_machines, recipe])
        found = (cells.get(check) for check in seen.checks)
        row = _row([*names, *(f"{_SIGNS[x.worst.status]} {x.text}" if x else "" for x in found)])
        if (room := room - len(row) - 1) < 0:
            rows += ["", f"And {len(seen.rows) - len(rows)} more rows, in the HTML report."]
            break
        rows.append(row)
    return "\n".join(head + rows + tail)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """In a code span no markup, mention or link is live."""
    text = " ".join(text[:200].split()).replace("\\", "/").replace("|", "\\|")
    fence, space = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}" if text else ""


def _block(lines: list[str]) -> list[str]:
    lines = [line[:300] for line in lines]
    fence = _fence("\n".join(lines), 3)
    return [f"{fence}text", *lines, fence, ""]
