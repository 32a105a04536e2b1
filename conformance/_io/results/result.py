"""A result: one check of one target, with all that a report shows of it."""

import json
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from conformance._core.axes import with_axes
from conformance._core.coverage import Coverage, Covered, as_stored, combined
from conformance._core.errors import CannotJudge
from conformance._core.masking import mask_secrets, without_secrets
from conformance._core.text import one_line, printable
from conformance._core.verdict import Finding, Word, exit_status_of
from conformance._io.files import check_format
from conformance._io.results.timing import Timing
from conformance._io.runs.run import jsonable

FORMAT = 1
PROPERTY = "conformance"
"""The JUnit property that holds a test's result."""
CHECKS = (
    "compare",
    "meaning",
    "precision",
    "loss",
    "replay",
    "graph",
    "modes",
    "resume",
    "pin",
    "steps",
    "accuracy",
    "run",
    "audit",
    "ops",
    "contract",
    "bench",
)

Status = Literal["ok", "skipped", "differs", "inconclusive", "error"]
STATUSES: dict[Word, Status] = {
    "conforms": "ok",
    "differs": "differs",
    "inconclusive": "inconclusive",
}
_JUDGED = set(STATUSES.values())


class Line(msgspec.Struct):
    name: str
    x: list[float]
    y: list[float]
    style: Literal["solid", "dashed", "dots", "bound"] = "solid"

    def __post_init__(self) -> None:
        if len(self.x) != len(self.y):
            raise ValueError("a line's x and y differ in length")


class Chart(msgspec.Struct, kw_only=True):
    title: str
    lines: list[Line]
    x_label: str = "step"
    log: bool = False
    mark: tuple[float, str] | None = None
    """The first place that is out of bounds."""
    places: list[str] = []
    """The names of x = 0, 1, ..., if x is not a number."""


class Result(msgspec.Struct):
    target: str
    recipe: str
    """Or the operator."""
    check: str
    dtype: str
    status: Status = "error"
    text: str = ""
    """In one line."""
    message: str = ""
    """Of a difference or an error, in full."""
    findings: list[Finding] = []
    figures: dict[str, str] = {}
    charts: list[Chart] = []
    divergences: list[str] = []
    notices: list[str] = []
    version: str = ""
    """The framework's name and version."""
    environment: dict[str, str] = {}
    command: str = ""
    ran_as: str = ""
    update: str = ""
    """What --update-golden did."""
    axes: str = ""
    """Such as "2 ranks, channels-last"."""
    timing: Timing | None = None
    coverage: Coverage = {}

    @property
    def word(self) -> Word:
        return next((k for k, x in STATUSES.items() if x == self.status), "inconclusive")

    @property
    def setting(self) -> str:
        return with_axes(self.dtype, self.axes)

    @property
    def label(self) -> str:
        return " / ".join(filter(None, (self.target, self.recipe, self.check, self.setting)))

    @property
    def rank(self) -> tuple[str, str, int, str]:
        position = CHECKS.index(self.check) if self.check in CHECKS else len(CHECKS)
        return self.target, self.recipe, position, self.dtype


class _Document(msgspec.Struct):
    format: int
    results: list[Result]


def escaped(result: Result) -> Result:
    """Without secrets, and with every control character spelt out. Only its message has lines."""
    result = _masked(result)
    shown: Result = _escaped(result)
    shown.message = printable(result.message)
    return shown


def _masked(result: Result) -> Result:
    """A result that was read from a file may hold the secrets of the command that made it."""
    words = [result.command, *sys.argv[1:]]
    hide = partial(without_secrets, words=words)
    return msgspec.structs.replace(
        result,
        command=mask_secrets([result.command])[0],
        text=hide(result.text),
        message=hide(result.message),
        notices=list(map(hide, result.notices)),
        findings=[
            replace(x, cause=hide(x.cause), context=hide(x.context)) for x in result.findings
        ],
        coverage={phase: replace(x, why=hide(x.why)) for phase, x in result.coverage.items()},
    )


def _escaped(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.replace(value, **_escaped(msgspec.structs.asdict(value)))
    if isinstance(value, Finding | Covered):
        return replace(value, **_escaped(vars(value)))
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_escaped, value))
    return one_line(value) if isinstance(value, str) else value


def encode(results: list[Result]) -> str:
    return json.dumps(jsonable(_Document(FORMAT, results)), separators=(",", ":"))


def encode_one(result: Result) -> str:
    return json.dumps({"format": FORMAT, **jsonable(result)}, separators=(",", ":"))


def decode(text: str, path: Path) -> list[Result]:
    """What `encode` or `encode_one` wrote. A lone result without a `format` has the first."""
    fix = "Write it again."
    try:
        document = json.loads(text)
        if isinstance(document, dict) and "results" not in document:
            document = {"format": document.get("format", 1), "results": [document]}
        check_format(path, document, FORMAT, fix)
        return msgspec.convert(document, _Document, strict=False).results
    except (ValueError, RecursionError) as error:
        raise CannotJudge(f"the results in {path} are damaged ({error}). {fix}") from None


def nothing_judged(results: list[Result], reference_counts: bool = False) -> bool:
    """The reference alone does not make a run in which every framework is missing a pass."""
    frameworks = [x for x in results if x.target != "reference"]
    counted = results if reference_counts or not frameworks else frameworks
    return not any(x.status in _JUDGED for x in counted)


def overall_word(results: list[Result], reference_counts: bool = False) -> Word:
    statuses = {result.status for result in results}
    if "differs" in statuses:
        return "differs"
    unsure = statuses & {"error", "inconclusive"} or nothing_judged(results, reference_counts)
    return "inconclusive" if unsure else "conforms"


def overall_status(
    results: list[Result], reference_counts: bool = False, allow_inconclusive: bool = False
) -> int:
    """What could not be checked at all is never allowed."""
    failed = any(x.status == "error" for x in results) or nothing_judged(results, reference_counts)
    word = overall_word(results, reference_counts)
    return exit_status_of(word, allow_inconclusive and not failed)


def overall_coverage(results: Iterable[Result]) -> Coverage:
    return combined(
        (
            (x.target, x.version, x.recipe, x.setting),
            as_stored(x.check, x.coverage) if x.status == "ok" else x.coverage,
        )
        for x in results
        # These are about single operators and the adapter, and not about a training run.
        if x.status in _JUDGED and (x.coverage or x.check not in ("ops", "contract", "bench"))
    )


def distinct(texts: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(text for own in texts for text in own if text))


def broken_suite(text: str) -> Result:
    return Result("the suite", "", "run", "", "error", text)
