"""Losses that are NaN, infinite or missing, wherever in a log they stand."""

import re

import numpy as np

from conformance._core.text import one_line
from conformance._io.logs import text
from conformance._io.logs.names import is_bound, role
from conformance._io.logs.parsed import Column, LineKind, ParsedLog

_WORDS = [re.compile(x) for x in (rb"nan(?![\w/-])", rb"inf(?:inity)?(?![\w/-])")]
_REACH = 200
_NAME = re.compile(rb"(?:[a-z]+ ){0,2}[\w/.@-]*\Z")
_BETWEEN = re.compile(
    rb"(?P<name>loss[\w/.@-]*)(?![\w/.@-])(?:"
    rb"(?P<next>(?:\W|\b(?:is|was|became|tensor|array)\b)+)"
    rb"|[^a-z(\[/]*(?:e[-+]\d+ *)?[(\[/](?:[^a-z]|e[-+]|avg|mean)*(?<!\w))"
)
"""From a loss's name to its value, or to a later number in brackets: "loss 2.5 (nan)"."""
_GOES_ON = re.compile(rb"""["']? *[:=]""")
_REPORTED = re.compile(rb"(?<![\w-])(?<!no )nan (loss\b(?! *[:=])|iterations: *[1-9])")


def scan(log: ParsedLog) -> None:
    """Search the raw text, to find such a loss on lines that no reader parses."""
    done = 0
    for chunk in map(bytes.lower, text.chunks(log.path)):
        for word in _WORDS:
            matches = ((x.start(), _loss_of(chunk, x)) for x in word.finditer(chunk))
            if first := next((x for x in matches if x[1]), None):
                found = done + chunk.count(b"\n", 0, first[0]) + 1, one_line(first[1])
                log.first_not_finite = min(found, log.first_not_finite or found)
        if log.first_not_finite:
            return
        done += chunk.count(b"\n")


def _loss_of(chunk: bytes, word: re.Match[bytes]) -> str:
    """The name of the loss whose value the word is, if any."""
    if _REPORTED.match(chunk, word.start()):
        return "loss"
    before = chunk[max(0, word.start() - _REACH) : word.start()].rpartition(b"\n")[2]
    at = before.rfind(b"loss")
    found = at >= 0 and _BETWEEN.fullmatch(before, at)
    if not found or _GOES_ON.match(chunk, word.end()):
        return ""
    assigned = found["next"] and not re.search(rb"[,|]", found["next"])
    if not assigned and re.match(rb" [a-z]", chunk[word.end() : word.end() + 2]):
        return ""  # "loss 2.5 (nan count 0)"
    start = _NAME.search(before, max(0, at - 60), at)
    name = text.decoded((start[0] if start else b"") + found["name"])
    harmless = word[0] != b"nan" and is_bound(name)
    return name if role(name.split()[-1]) == "loss" and not harmless else ""


def drop_harmless_blanks(log: ParsedLog, loss: Column) -> None:
    """Drop each `None` that is a printed setting, or belongs to a rarely measured loss."""
    rows = loss.rows()
    start = rows.lines[rows.blank.argmin()]
    for key, column in list(log.columns.items()):
        rows = column.rows()
        if not rows.blank.any():
            continue
        harmless = np.zeros(len(rows.lines), bool)
        if column.kind is LineKind.UNNUMBERED and column.per != "epoch":
            harmless = (rows.lines < start) & ~np.isin(rows.templates, rows.templates[~rows.blank])
        not_yet = np.logical_and.accumulate(rows.blank)
        if column.kind is LineKind.BAR:
            harmless = not_yet & (rows.steps == 0)
        if column is not loss:
            harmless |= is_bound(column.name) or rows.blank.sum() >= max(2, (~rows.blank).sum())
            harmless |= not_yet & (not_yet.sum() > 1)
        column.parts = [rows.take(~(harmless & rows.blank))]
        if not column.count:
            del log.columns[key]


def first(log: ParsedLog, loss: Column) -> tuple[int, str] | None:
    """The line and the name of the first loss that is not finite."""
    found = []
    for column in log.columns.values():
        if column is loss or role(column.name) == "loss":
            lines, values, *_ = column.rows()
            not_finite = ~np.isfinite(values)
            if column is not loss and is_bound(column.name):
                not_finite &= ~np.logical_and.accumulate(np.isinf(values))
            if not_finite.any():
                found.append((int(lines[not_finite.argmax()]), column.name))
    return min(found, default=None)
