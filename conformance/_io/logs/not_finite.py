"""Losses that are NaN, infinite or missing, wherever in a log they stand."""

import re

import numpy as np

from conformance._core.text import one_line
from conformance._io.logs import text
from conformance._io.logs.names import is_bound, role
from conformance._io.logs.sheet import Column, Kind, Sheet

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


def scan(sheet: Sheet) -> None:
    """Look through the text itself, for what stands on lines that no reader takes in."""
    done = 0
    for piece in map(bytes.lower, text.pieces(sheet.path)):
        for word in _WORDS:
            sightings = ((x.start(), _loss_of(piece, x)) for x in word.finditer(piece))
            if first := next((x for x in sightings if x[1]), None):
                found = done + piece.count(b"\n", 0, first[0]) + 1, one_line(first[1])
                sheet.sighted = min(found, sheet.sighted or found)
        if sheet.sighted:
            return
        done += piece.count(b"\n")


def _loss_of(piece: bytes, word: re.Match[bytes]) -> str:
    """The name of the loss whose value the word is, if any."""
    if _REPORTED.match(piece, word.start()):
        return "loss"
    before = piece[max(0, word.start() - _REACH) : word.start()].rpartition(b"\n")[2]
    at = before.rfind(b"loss")
    found = at >= 0 and _BETWEEN.fullmatch(before, at)
    if not found or _GOES_ON.match(piece, word.end()):
        return ""
    assigned = found["next"] and not re.search(rb"[,|]", found["next"])
    if not assigned and re.match(rb" [a-z]", piece[word.end() : word.end() + 2]):
        return ""  # "loss 2.5 (nan count 0)"
    start = _NAME.search(before, max(0, at - 60), at)
    name = text.decoded((start[0] if start else b"") + found["name"])
    harmless = word[0] != b"nan" and is_bound(name)
    return name if role(name.split()[-1]) == "loss" and not harmless else ""


def drop_harmless_blanks(sheet: Sheet, loss: Column) -> None:
    """`None` is no fault among the settings, nor in another loss that is seldom measured."""
    rows = loss.rows()
    start = rows.lines[rows.blank.argmin()]
    for key, column in list(sheet.columns.items()):
        rows = column.rows()
        if not rows.blank.any():
            continue
        harmless = np.zeros(len(rows.lines), bool)
        if column.kind is Kind.UNNUMBERED and column.per != "epoch":
            harmless = (rows.lines < start) & ~np.isin(rows.forms, rows.forms[~rows.blank])
        not_yet = np.logical_and.accumulate(rows.blank)
        if column.kind is Kind.BAR:
            harmless = not_yet & (rows.steps == 0)
        if column is not loss:
            harmless |= is_bound(column.name) or rows.blank.sum() >= max(2, (~rows.blank).sum())
            harmless |= not_yet & (not_yet.sum() > 1)
        column.parts = [rows.take(~(harmless & rows.blank))]
        if not column.count:
            del sheet.columns[key]


def first(sheet: Sheet, loss: Column) -> tuple[int, str] | None:
    """Its line and its name."""
    found = []
    for column in sheet.columns.values():
        if column is loss or role(column.name) == "loss":
            lines, values, *_ = column.rows()
            spoilt = ~np.isfinite(values)
            if column is not loss and is_bound(column.name):
                spoilt &= ~np.logical_and.accumulate(np.isinf(values))
            if spoilt.any():
                found.append((int(lines[spoilt.argmax()]), column.name))
    return min(found, default=None)
