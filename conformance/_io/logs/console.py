"""Console logs: ``loss: 1.23``, ``loss=1.23`` or ``loss 1.23``, among other fields and lines.

Lines that differ only in their digits have their numbers in the same columns, and are read at once.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._io.logs import headings, text
from conformance._io.logs.cells import plain, quick_floats, refuse_overflow
from conformance._io.logs.console_lines import Figure, Shape, Span, analyse
from conformance._io.logs.names import is_training_loss, role
from conformance._io.logs.omissions import CountedLines
from conformance._io.logs.passes import split_passes
from conformance._io.logs.sheet import Column, Kind, Rows, Sheet, equal_groups, sample

_TO_SHAPE = bytes.maketrans(b"123456789", b"0" * 9)
_LONGEST_LINE = 2**14
_MANY_SHAPES = 1500
_HASH = re.compile(rb"(?<![\w.])(?=[0-9e]*[a-df])(?=[a-f]*[0-9])[0-9a-f]{7}[0-9a-f-]*(?![\w.])")


def read(sheet: Sheet) -> None:
    sheet.format, sheet.unit = "a console log", "line"
    _Reader(sheet).read(text.pieces(sheet.path, mark_redrawn=True))
    if not any(is_training_loss(x.name) or sheet.is_chosen(x.name) for x in sheet.columns.values()):
        _Reader(sheet).read(headings.labelled(text.pieces(sheet.path, mark_redrawn=True), sheet))


class _Reader:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet, self._counted = sheet, CountedLines()
        self._epoch_marks: list[Rows] = []
        self._validation_marks: list[Array] = [np.zeros(0, int)]

    def read(self, pieces: Iterable[bytes]) -> None:
        sheet, done = self._sheet, 0
        last_word = "".join(sheet.chosen.lower().partition(" per ")[0].split()[-1:])
        chosen = re.sub(r"\d", "0", last_word).encode().decode("latin1")
        for piece in pieces:
            groups = _by_shape(piece)
            if len(groups) > _MANY_SHAPES:
                piece = _without_clutter(piece, list(groups), chosen, sheet)
                groups = _by_shape(piece)
            content = np.frombuffer(piece, np.uint8)
            starts = np.concatenate([[0], np.flatnonzero(content == ord("\n")) + 1])
            for shape, indices in groups.items():
                for found in analyse(shape[:_LONGEST_LINE].decode("latin1"), chosen):
                    own = np.array(indices)
                    self._enter(found, _Alike(content, starts[own], shape), own + done + 1)
            done += len(starts) - 1
        self._finish(done)

    def _enter(self, found: Shape, alike: _Alike, lines: Array) -> None:
        redrawn = alike.shape.endswith(text.REDRAWN)
        if found.kind is Kind.BAR and not found.figures:
            return
        steps, epochs, totals = map(alike.counts, (found.step, found.epoch, found.total))
        rows = Rows(
            lines, found.nans, steps, epochs, totals, self._sheet.form(found.words), redrawn
        )
        seen: Counter[str] = Counter()
        for figure in found.figures:
            for key, own in alike.keys(figure.key):
                name = f"{figure.qualifier} {key}".strip()
                if self._sheet.wants(name):
                    seen[name] += 1
                    name += f" ({seen[name]})" * (seen[name] > 1)
                    self._add(name, found, figure, alike, rows, own)
        if not redrawn and found.kind is not Kind.BAR and (found.step or found.epoch):
            self._counted.add(found.per, rows)
        if found.kind is Kind.UNNUMBERED and found.epoch and not found.step and not seen:
            self._epoch_marks.append(rows._replace(totals=alike.counts(found.epochs)))
        if found.phase and not found.figures:
            self._validation_marks.append(lines)

    def _add(
        self, name: str, found: Shape, figure: Figure, alike: _Alike, rows: Rows, own: Array | None
    ) -> None:
        sheet = self._sheet
        per = found.per if sheet.is_loss(name) else ""
        rows = rows if own is None else rows.take(own)
        if not figure.value:
            sheet.add(name, rows._replace(values=np.nan, blank=True), found.kind, per)
            return
        texts = alike.texts(figure.value, own)
        if b"," in texts[0]:
            texts = np.array([plain(x.decode()) for x in texts], "S")
        values = _floats(texts)
        refuse_overflow(sheet, name, values, texts, rows.lines)
        column = sheet.add(name, rows._replace(values=values * figure.scale), found.kind, per)
        column.digits.see(x.decode() for x in texts[:3])

    def _finish(self, whole_lines: int) -> None:
        sheet = self._sheet
        if self._epoch_marks:
            # Where "Epoch 2/4" opens each epoch, "best epoch: 2" opens none.
            marks = Rows.joined(self._epoch_marks)
            headings = marks.take(~np.isnan(marks.totals))
            sheet.epoch_marks = headings if len(headings.lines) > 1 else marks
        for column in sheet.columns.values():
            if column.kind is Kind.UNNUMBERED:
                _settle_steps(column)
        self._counted.add_omissions(sheet, whole_lines)
        announced = np.sort(np.concatenate(self._validation_marks))
        for column in [x for x in sheet.columns.values() if is_training_loss(x.name)]:
            split_passes(sheet, column, announced)


def _settle_steps(column: Column) -> None:
    """A bar before every line gives the steps. So does a leading number, if it rises."""
    rows = column.rows()
    rising = len(rows.lines) > 1 and (np.diff(rows.steps) > 0).all()
    if rising or (column.per not in ("number", "") and not np.isnan(rows.steps).any()):
        column.kind = Kind.NUMBERED
    else:
        column.parts = [rows._replace(steps=np.nan, totals=np.nan)]


def _by_shape(piece: bytes) -> dict[bytes, list[int]]:
    groups = defaultdict(list)
    for index, shape in enumerate(piece.translate(_TO_SHAPE).split(b"\n")):
        groups[shape].append(index)
    return groups


def _without_clutter(piece: bytes, shapes: list[bytes], chosen: str, sheet: Sheet) -> bytes:
    """Hashes, and many numbers of changing width, give nearly every line a shape of its own."""
    idle = set()
    for shape in sample(shapes):
        for found in analyse(shape[:_LONGEST_LINE].decode("latin1"), chosen):
            idle |= {shape[slice(*x.key)] for x in found.figures}
    chosen_words = sheet.chosen.lower().encode().split()
    idle = {
        x for x in idle if not (b"0" in x or role(x.decode("latin1")) or x.lower() in chosen_words)
    }
    idle -= {b"time", b"cost"}  # With a word before them, they are times.
    for key in idle:
        own = re.escape(key)
        pair = rb"""%b(?<![\w./@-]%b)["']?[:= ] ?-?[0-9]+\.[0-9]+(?:e[-+][0-9]+)?""" % (own, own)
        piece = re.sub(pair, key + b";", piece)
    return _HASH.sub(b"x", piece) if any(map(_HASH.search, sample(shapes))) else piece


def _floats(texts: Array) -> Array:
    found = quick_floats(b",".join(texts.tolist()), len(texts))
    return texts.astype(float) if found is None else found


class _Alike:
    """Lines of one shape."""

    def __init__(self, content: Array, starts: Array, shape: bytes) -> None:
        self._content, self._starts, self.shape = content, starts, shape

    def texts(self, span: Span, rows: Array | None = None) -> Array:
        starts = self._starts if rows is None else self._starts[rows]
        letters = self._content[starts[:, None] + np.arange(*span)]
        return letters.view(f"S{span[1] - span[0]}")[:, 0]

    def counts(self, span: Span | None) -> Any:
        if span is None:
            return np.nan
        texts = self.texts(span)
        if b"," in texts[0]:
            grouped = re.fullmatch(rb"\d+(,\d{3})+", texts[0])
            texts = np.array([x.replace(b",", b"") if grouped else x.split(b",")[0] for x in texts])
        return _floats(texts)

    def keys(self, span: Span) -> list[tuple[str, Array | None]]:
        """Keys such as top1 and top5 share a shape. Each comes with its rows, or None for all."""
        key = self.shape[slice(*span)]
        if b"0" not in key:
            return [(text.decoded(key), None)]
        texts = self.texts(span)
        if (texts == texts[0]).all():
            return [(text.decoded(texts[0]), None)]
        return [(text.decoded(texts[rows[0]]), rows) for rows in equal_groups(texts)]
