"""Console logs: ``loss: 1.23``, ``loss=1.23`` or ``loss 1.23``, among other fields and lines.

Lines that differ only in their digits have their numbers in the same columns, and are read at once.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._io.logs import headings, text
from conformance._io.logs.cells import plain, quick_floats, refuse_overflow
from conformance._io.logs.console_lines import Extent, LineFields, Metric, analyse
from conformance._io.logs.names import is_training_loss, role
from conformance._io.logs.omissions import CountedLines
from conformance._io.logs.parsed import Column, LineKind, ParsedLog, Rows, equal_groups, sample
from conformance._io.logs.passes import split_passes

_TO_SHAPE = bytes.maketrans(b"123456789", b"0" * 9)
_LONGEST_LINE = 2**14
_MANY_SHAPES = 1500
_HASH = re.compile(rb"(?<![\w.])(?=[0-9e]*[a-df])(?=[a-f]*[0-9])[0-9a-f]{7}[0-9a-f-]*(?![\w.])")


def read(log: ParsedLog) -> None:
    log.format, log.unit = "a console log", "line"
    _ConsoleReader(log).read(text.chunks(log.path, mark_redrawn=True))
    if not any(is_training_loss(x.name) or log.is_chosen(x.name) for x in log.columns.values()):
        _ConsoleReader(log).read(headings.labelled(text.chunks(log.path, mark_redrawn=True), log))


class _ConsoleReader:
    def __init__(self, log: ParsedLog) -> None:
        self._log, self._counted = log, CountedLines()
        self._epoch_headings: list[Rows] = []
        self._validation_headings: list[Array] = [np.zeros(0, int)]

    def read(self, chunks: Iterable[bytes]) -> None:
        log, done = self._log, 0
        last_word = "".join(log.chosen.lower().partition(" per ")[0].split()[-1:])
        chosen = re.sub(r"\d", "0", last_word).encode().decode("latin1")
        for chunk in chunks:
            groups = _by_shape(chunk)
            if len(groups) > _MANY_SHAPES:
                chunk = _without_unused_fields(chunk, list(groups), chosen, log)
                groups = _by_shape(chunk)
            content = np.frombuffer(chunk, np.uint8)
            starts = np.concatenate([[0], np.flatnonzero(content == ord("\n")) + 1])
            for shape, indices in groups.items():
                for found in analyse(shape[:_LONGEST_LINE].decode("latin1"), chosen):
                    own = np.array(indices)
                    self._enter(found, _LineGroup(content, starts[own], shape), own + done + 1)
            done += len(starts) - 1
        self._finish(done)

    def _enter(self, found: LineFields, group: _LineGroup, lines: Array) -> None:
        redrawn = group.shape.endswith(text.REDRAWN)
        if found.kind is LineKind.BAR and not found.metrics:
            return
        steps, epochs, totals = map(group.counts, (found.step, found.epoch, found.total))
        template = self._log.template(found.words)
        rows = Rows(lines, found.nans, steps, epochs, totals, template, redrawn)
        seen: Counter[str] = Counter()
        for metric in found.metrics:
            for key, own in group.keys(metric.key):
                name = f"{metric.qualifier} {key}".strip()
                if self._log.wants(name):
                    seen[name] += 1
                    name += f" ({seen[name]})" * (seen[name] > 1)
                    self._add(name, found, metric, group, rows, own)
        if not redrawn and found.kind is not LineKind.BAR and (found.step or found.epoch):
            self._counted.add(found.per, rows)
        if found.kind is LineKind.UNNUMBERED and found.epoch and not found.step and not seen:
            self._epoch_headings.append(rows._replace(totals=group.counts(found.epochs)))
        if found.phase and not found.metrics:
            self._validation_headings.append(lines)

    def _add(
        self,
        name: str,
        found: LineFields,
        metric: Metric,
        group: _LineGroup,
        rows: Rows,
        own: Array | None,
    ) -> None:
        log = self._log
        per = found.per if log.is_loss(name) else ""
        rows = rows if own is None else rows.take(own)
        if not metric.value:
            log.add(name, rows._replace(values=np.nan, blank=True), found.kind, per)
            return
        texts = group.texts(metric.value, own)
        if b"," in texts[0]:
            texts = np.array([plain(x.decode()) for x in texts], "S")
        values = _floats(texts)
        refuse_overflow(log, name, values, texts, rows.lines)
        column = log.add(name, rows._replace(values=values * metric.scale), found.kind, per)
        column.digits.see(x.decode() for x in texts[:3])

    def _finish(self, whole_lines: int) -> None:
        log = self._log
        if self._epoch_headings:
            # Where "Epoch 2/4" opens each epoch, "best epoch: 2" opens none.
            marks = Rows.joined(self._epoch_headings)
            headings = marks.take(~np.isnan(marks.totals))
            log.epoch_headings = headings if len(headings.lines) > 1 else marks
        for column in log.columns.values():
            if column.kind is LineKind.UNNUMBERED:
                _settle_steps(column)
        self._counted.add_omissions(log, whole_lines)
        announced = np.sort(np.concatenate(self._validation_headings))
        for column in [x for x in log.columns.values() if is_training_loss(x.name)]:
            split_passes(log, column, announced)


def _settle_steps(column: Column) -> None:
    """Keep the steps if they come from a progress bar on every line, or are rising numbers."""
    rows = column.rows()
    rising = len(rows.lines) > 1 and (np.diff(rows.steps) > 0).all()
    if rising or (column.per not in ("number", "") and not np.isnan(rows.steps).any()):
        column.kind = LineKind.NUMBERED
    else:
        column.parts = [rows._replace(steps=np.nan, totals=np.nan)]


def _by_shape(chunk: bytes) -> dict[bytes, list[int]]:
    groups = defaultdict(list)
    for index, shape in enumerate(chunk.translate(_TO_SHAPE).split(b"\n")):
        groups[shape].append(index)
    return groups


def _without_unused_fields(chunk: bytes, shapes: list[bytes], chosen: str, log: ParsedLog) -> bytes:
    """Remove hashes and unused numbers, which would give nearly every line its own shape."""
    unused = set()
    for shape in sample(shapes):
        for found in analyse(shape[:_LONGEST_LINE].decode("latin1"), chosen):
            unused |= {shape[slice(*x.key)] for x in found.metrics}
    chosen_words = log.chosen.lower().encode().split()
    unused = {
        x
        for x in unused
        if not (b"0" in x or role(x.decode("latin1")) or x.lower() in chosen_words)
    }
    unused -= {b"time", b"cost"}  # With a word before them, they are times.
    for key in unused:
        own = re.escape(key)
        pair = rb"""%b(?<![\w./@-]%b)["']?[:= ] ?-?[0-9]+\.[0-9]+(?:e[-+][0-9]+)?""" % (own, own)
        chunk = re.sub(pair, key + b";", chunk)
    return _HASH.sub(b"x", chunk) if any(map(_HASH.search, sample(shapes))) else chunk


def _floats(texts: Array) -> Array:
    found = quick_floats(b",".join(texts.tolist()), len(texts))
    return texts.astype(float) if found is None else found


class _LineGroup:
    """Lines of one shape, whose numbers stand at the same offsets."""

    def __init__(self, content: Array, starts: Array, shape: bytes) -> None:
        self._content, self._starts, self.shape = content, starts, shape

    def texts(self, span: Extent, rows: Array | None = None) -> Array:
        starts = self._starts if rows is None else self._starts[rows]
        letters = self._content[starts[:, None] + np.arange(*span)]
        return letters.view(f"S{span[1] - span[0]}")[:, 0]

    def counts(self, span: Extent | None) -> Any:
        if span is None:
            return np.nan
        texts = self.texts(span)
        if b"," in texts[0]:
            grouped = re.fullmatch(rb"\d+(,\d{3})+", texts[0])
            texts = np.array([x.replace(b",", b"") if grouped else x.split(b",")[0] for x in texts])
        return _floats(texts)

    def keys(self, span: Extent) -> list[tuple[str, Array | None]]:
        """Keys such as top1 and top5 share a shape. Each comes with its rows, or None for all."""
        key = self.shape[slice(*span)]
        if b"0" not in key:
            return [(text.decoded(key), None)]
        texts = self.texts(span)
        if (texts == texts[0]).all():
            return [(text.decoded(texts[0]), None)]
        return [(text.decoded(texts[rows[0]]), rows) for rows in equal_groups(texts)]
