"""Any text, read by the user's regular expression. Its groups are the columns of a table."""

import re
from pathlib import Path

import numpy as np

from conformance._core.errors import CannotJudge
from conformance._io.logs import records, text
from conformance._io.logs.cells import PLACEHOLDER
from conformance._io.logs.names import role
from conformance._io.logs.parsed import ParsedLog

FORMAT = "lines that match --pattern"
_EXAMPLE = r"'(?P<step>\d+): (?P<loss>\S+)'"
_NO_NUMBER = re.compile(rf"(?<!\w)[-+]?(?:nan|inf(?:inity)?|{PLACEHOLDER})(?!\w)", re.IGNORECASE)
_DUMMY_NUMBERS = ("9.0909", "9.090909e+09", "90909")


def read(log: ParsedLog, pattern: str) -> bool:
    """False if the pattern matches no line."""
    expression, groups = _compiled(pattern)
    for lines, line_numbers, _ in text.numbered_lines(log.path):
        numbers, rows = [], []
        for number, line in enumerate(lines, line_numbers[0]):
            found = [x.groups() for x in expression.finditer(line)]
            for row in found or _not_finite(expression, line):
                numbers.append(number)
                rows.append(row)
        if rows:
            log.format = FORMAT
            cells = {name: [row[group - 1] for row in rows] for name, group in groups.items()}
            records.enter(log, cells, np.array(numbers))
    return log.format == FORMAT


def unmatched(where: Path | str) -> CannotJudge:
    return CannotJudge(f"--pattern matches no line of {where}. It is written as {_EXAMPLE}.")


def _compiled(pattern: str) -> tuple[re.Pattern[str], dict[str, int]]:
    try:
        expression = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise CannotJudge(f"--pattern is not a regular expression ({error}). Correct it.") from None
    groups = dict(expression.groupindex)
    if not any(role(name) == "loss" for name in groups):
        unnamed = set(range(1, expression.groups + 1)) - set(groups.values())
        if len(unnamed) != 1:
            raise CannotJudge(f"--pattern has no group named `loss`. It is written as {_EXAMPLE}.")
        groups["loss"] = unnamed.pop()
    return expression, groups


def _not_finite(expression: re.Pattern[str], line: str) -> list[tuple[str | None, ...]]:
    """Match a line that has NaN or a placeholder where the pattern expects digits."""
    for number in _DUMMY_NUMBERS if _NO_NUMBER.search(line) else ():
        if found := expression.search(_NO_NUMBER.sub(number, line)):
            return [tuple("nan" if x and x[:4] == number[:4] else x for x in found.groups())]
    return []
