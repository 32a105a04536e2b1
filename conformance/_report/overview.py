"""What every form of a report says first: the verdict, and the matrix of targets and checks."""

from collections import Counter
from dataclasses import dataclass, field

from conformance._core.axes import MIXED, with_axes
from conformance._core.text import one_line
from conformance._core.verdict import BROKEN, MOVED
from conformance._io.results.result import CHECKS, STATUSES, Result, Status, overall_word
from conformance._report.coverage import describe_results

_WORST_FIRST: dict[Status, str] = {
    "differs": "different",
    "error": "not judged",
    "inconclusive": "inconclusive",
    "ok": "ok",
    "skipped": "skipped",
}
_GROUPS = {"ops": "operators", "contract": "clauses", "bench": "workloads"}


@dataclass
class MatrixCell:
    results: list[Result] = field(default_factory=list)

    @property
    def worst(self) -> Result:
        return min(self.results, key=severity)

    @property
    def text(self) -> str:
        status = self.worst.status
        alike = sum(x.status == status for x in self.results)
        for news in (x for x in (MOVED, BROKEN) if self.worst.text.startswith(x)):
            return news
        return status if alike == len(self.results) else f"{status}, {alike} of {len(self.results)}"


@dataclass
class Overview:
    status: Status
    verdict: str
    counts: str
    coverage: list[str]
    checks: list[str]
    rows: dict[tuple[str, str, str, str], dict[str, MatrixCell]]
    """By target, version, machine, and recipe with its axes; and by check."""
    several_machines: bool


def severity(result: Result) -> int:
    return list(_WORST_FIRST).index(result.status)


def machine(result: Result) -> str:
    return result.environment.get("gpu") or result.environment.get("cpu", "")


def overview(results: list[Result]) -> Overview:
    places: dict[str, set[tuple[str, str]]] = {x.target: set() for x in results}
    for result in (x for x in results if x.version):
        places[result.target].add((result.version, machine(result)))
    rows: dict[tuple[str, str, str, str], dict[str, MatrixCell]] = {}
    for result in sorted(
        results, key=lambda x: (x.check != "compare", x.target, x.version, x.rank)
    ):
        # A skipped check never learnt the version, and joins the row that did.
        own = places[result.target]
        where = min(own) if len(own) == 1 else (result.version, machine(result))
        recipe = with_axes(result.recipe, result.dtype * (result.dtype in MIXED), result.axes)
        key = (result.target, *where, _GROUPS.get(result.check, recipe))
        rows.setdefault(key, {}).setdefault(result.check, MatrixCell()).results.append(result)
    present = {result.check for result in results}
    verdict, counts = overall_word(results), Counter(result.status for result in results)
    return Overview(
        STATUSES[verdict],
        verdict.capitalize(),
        "Checks: "
        + ", ".join(f"{counts[x]} {word}" for x, word in _WORST_FIRST.items() if counts[x]),
        [] if verdict == "differs" else describe_results(results),
        [*(x for x in CHECKS if x in present), *sorted(present - set(CHECKS))],
        rows,
        len({key[2] for key in rows} - {""}) > 1,
    )


def describe_matrix(seen: Overview) -> str:
    table = [["target", "version", "machine", "recipe", *seen.checks]]
    for key, cells in seen.rows.items():
        table.append(
            [*map(one_line, key), *(cells[x].text if x in cells else "" for x in seen.checks)]
        )
    table = [row if seen.several_machines else row[:2] + row[3:] for row in table]
    return "\n".join(
        [f"{seen.verdict}. {seen.counts}", *map(one_line, seen.coverage), *align(table)]
    )


def align(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
