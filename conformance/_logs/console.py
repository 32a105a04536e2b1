"""Console logs: ``loss: 1.23``, ``loss=1.23`` or ``loss 1.23``, among other fields and lines.

Lines that differ only in their digits have their numbers in the same columns, and are read at once.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import numpy as np

from conformance._logs import text
from conformance._logs.cells import plain, quick_floats
from conformance._logs.console_lines import Shape, Span, analyse
from conformance._logs.names import is_validation, role
from conformance._logs.sheet import Kind, Sheet, sample

if TYPE_CHECKING:
    from conformance._contract import Array

_TO_SHAPE = bytes.maketrans(b"123456789", b"0" * 9)
_LONGEST_LINE = 2**14
_MANY_SHAPES = 1500
_HASH = re.compile(rb"(?<![\w.])(?=[0-9e]*[a-df])(?=[a-f]*[0-9])[0-9a-f]{7}[0-9a-f-]*(?![\w.])")


def read(sheet: Sheet) -> None:
    sheet.format, sheet.unit, done = "a console log", "line", 0
    chosen = re.sub(r"\d", "0", sheet.chosen.lower()).strip().encode().decode("latin1")
    for piece in text.pieces(sheet.path, mark_redrawn=True):
        groups = _by_shape(piece)
        if len(groups) > _MANY_SHAPES:
            piece = _without_clutter(piece, list(groups), chosen, sheet)
            groups = _by_shape(piece)
        content = np.frombuffer(piece, np.uint8)
        starts = np.concatenate([[0], np.flatnonzero(content == ord("\n")) + 1])
        for shape, indices in groups.items():
            if found := analyse(shape[:_LONGEST_LINE].decode("latin1"), chosen):
                own = np.array(indices)
                _Alike(content, starts[own], shape).enter(sheet, found, own + done + 1)
        done += len(starts) - 1


def _by_shape(piece: bytes) -> dict[bytes, list[int]]:
    groups = defaultdict(list)
    for index, shape in enumerate(piece.translate(_TO_SHAPE).split(b"\n")):
        groups[shape].append(index)
    return groups


def _without_clutter(piece: bytes, shapes: list[bytes], chosen: str, sheet: Sheet) -> bytes:
    """Hashes, and many numbers of changing width, give nearly every line a shape of its own."""
    idle = set()
    for shape in sample(shapes):
        found = analyse(shape[:_LONGEST_LINE].decode("latin1"), chosen)
        idle |= {shape[slice(*x.key)] for x in found.figures} if found else set()
    chosen_words = sheet.chosen.lower().encode().split()
    idle = {
        x for x in idle if not (b"0" in x or role(x.decode("latin1")) or x.lower() in chosen_words)
    }
    idle -= {b"time", b"cost"}  # With a word before them, they are times.
    for key in idle:
        own = re.escape(key)
        pair = rb"""%b(?<![\w./@-]%b)["']?[:= ] ?-?[0-9]+\.[0-9]+(?:e[-+][0-9]+)?""" % (own, own)
        piece = re.sub(pair, b";", piece)
    return _HASH.sub(b"x", piece) if any(map(_HASH.search, sample(shapes))) else piece


def _floats(texts: Array) -> Array:
    found = quick_floats(b",".join(texts.tolist()), len(texts))
    return texts.astype(float) if found is None else found


class _Alike:
    """Lines of one shape."""

    def __init__(self, content: Array, starts: Array, shape: bytes) -> None:
        self._content, self._starts, self._shape = content, starts, shape

    def enter(self, sheet: Sheet, found: Shape, lines: Array) -> None:
        steps, epochs = self._counts(found.step), self._counts(found.epoch)
        kind = Kind.NUMBERED if found.step else Kind.UNNUMBERED
        kind = Kind.BAR if b"%|" in self._shape else kind
        seen: Counter[str] = Counter()
        for figure in found.figures:
            for key, rows in self._keys(figure.key):
                name = f"{figure.qualifier} {key}".strip()
                if not sheet.wants(name):
                    continue
                seen[name] += 1
                name += f" ({seen[name]})" * (seen[name] > 1)
                texts = self._texts(figure.value)[rows]
                if b"," in texts[0]:
                    texts = np.array([plain(x.decode()) for x in texts], "S")
                values = _floats(texts) * figure.scale
                where = (lines[rows], values, steps[rows], epochs[rows])
                column = sheet.add(
                    name, *where, kind=kind, redrawn=self._shape.endswith(text.REDRAWN)
                )
                column.digits.see(x.decode() for x in texts[:3])
                if found.total and not is_validation(name):
                    total = int(self._counts(found.total)[0])
                    sheet.steps_per_epoch = max(sheet.steps_per_epoch, total)
        if found.epoch and not found.step and not seen:
            sheet.epoch_marks.append(np.array([lines, epochs]))

    def _texts(self, span: Span) -> Array:
        letters = self._content[self._starts[:, None] + np.arange(*span)]
        return letters.view(f"S{span[1] - span[0]}")[:, 0]

    def _counts(self, span: Span | None) -> Array:
        if span is None:
            return np.full(len(self._starts), np.nan)
        texts = self._texts(span)
        if b"," in texts[0]:
            grouped = re.fullmatch(rb"\d+(,\d{3})+", texts[0])
            texts = np.array([x.replace(b",", b"") if grouped else x.split(b",")[0] for x in texts])
        return _floats(texts)

    def _keys(self, span: Span) -> list[tuple[str, slice | Array]]:
        """Keys such as top1 and top5 share a shape."""
        key = self._shape[slice(*span)]
        if b"0" not in key:
            return [(text.decoded(key), slice(None))]
        texts = self._texts(span)
        if (texts == texts[0]).all():
            return [(text.decoded(texts[0]), slice(None))]
        return [(text.decoded(x), texts == x) for x in np.unique(texts)]
