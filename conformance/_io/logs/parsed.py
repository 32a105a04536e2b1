"""A log as every reader returns it: named columns of numbers, with lines, steps and epochs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._core.text import one_line
from conformance._io.logs.names import role

MAX_VALUES = 2 * 10**7
MAX_STEP = 2**53
"""Up to here, a float holds every whole number."""
BY_ORDER = "To take the lines as they come, pass --by-order."
_MAX_COLUMNS = 1000
_SAMPLE = 200
_NUMBER = re.compile(r"\s*[-+]?0*(\d*)(?:\.(\d*))?(?:[eE]([-+]?\d{1,3}))?\s*")


class LineKind(IntEnum):
    """Whether the lines of a column have a step, or come from a progress bar."""

    NUMBERED = 0
    UNNUMBERED = 1
    BAR = 2
    EXTRA = 3
    """From a second pass within an epoch, such as an unlabelled evaluation."""


class Rows(NamedTuple):
    """A column's entries. NaN is unknown. Before `joined`, a field may be one value for all."""

    lines: Any
    values: Any
    steps: Any = np.nan
    epochs: Any = np.nan
    totals: Any = np.nan
    """The 100 of "3/100"."""
    templates: Any = 0
    """The index of the line's template, which is its set of words."""
    redrawn: Any = False
    blank: Any = False
    """Whether the value is NaN because the line says `None`, or gives no value."""

    @classmethod
    def joined(cls, parts: list[Rows]) -> Rows:
        """All the parts' entries, in the file's order."""
        sizes = [len(part.lines) for part in parts]
        rows = cls(*(_joined(cells, sizes) for cells in zip(*parts, strict=True)))
        disordered = (np.diff(rows.lines) < 0).any()
        return rows.take(np.argsort(rows.lines, kind="stable")) if disordered else rows

    def take(self, rows: Array) -> Rows:
        return Rows(*(x[rows] if isinstance(x, np.ndarray) else x for x in self))


@dataclass
class Digits:
    """How finely a column was printed: the most decimals, and the most significant digits."""

    decimals: int = -400
    significant: int = 0
    scientific: bool = False
    """Its format fixes the significant digits, and so rounds no small number to zero."""

    @property
    def seen(self) -> bool:
        return self.decimals != Digits.decimals

    def see(self, texts: Iterable[str]) -> None:
        for found in filter(None, map(_NUMBER.fullmatch, texts)):
            whole, fraction = found[1], found[2] or ""
            self.decimals = max(self.decimals, len(fraction) - int(found[3] or 0))
            self.significant = max(self.significant, len((whole + fraction).lstrip("0")))
            # A number rounded to decimals may show as 1.5e-07, but not 1.5e-03 or 1.50e-07.
            if found[3] and (int(found[3]) >= -3 or fraction[1:].endswith("0")):
                self.scientific = True

    def with_smallest(self, values: Array) -> Digits:
        """Only a sample of the texts was seen, and the smallest numbers have the most decimals."""
        sizes = np.abs(values[np.isfinite(values) & (values != 0)])
        smallest = np.partition(sizes, _SAMPLE)[:_SAMPLE] if len(sizes) > _SAMPLE else sizes
        digits = replace(self)
        digits.see(np.format_float_positional(x, trim="-") for x in smallest if x < 1)
        return digits

    def rounding(self, values: Array) -> Array:
        """Half a last digit, whether the format fixed the decimals or the significant digits."""
        if not self.seen:
            return np.zeros(len(values))
        digits = self.with_smallest(values)
        sizes = np.abs(np.nan_to_num(values, nan=0, posinf=0, neginf=0))
        with np.errstate(divide="ignore"):
            last = np.floor(np.log10(sizes)) + 1 - digits.significant
        finest = -np.inf if self.scientific else min(-digits.decimals, 300)
        return np.asarray(0.5 * 10.0 ** np.clip(last, finest, 300))


@dataclass(eq=False)
class Column:
    """One series: the values of one name, in lines that are counted the same way."""

    name: str
    kind: LineKind
    per: str = ""
    """What counts its lines on a console, such as "iter" or "epoch"."""
    digits: Digits = field(default_factory=Digits)
    relative: float = 0.0
    """The relative rounding error of a binary format."""
    parts: list[Rows] = field(default_factory=list)
    _joined: Rows | None = None

    def rows(self) -> Rows:
        if len(self.parts) > 1 or self.parts[0] is not self._joined:
            self._joined = Rows.joined(self.parts)
            self.parts = [self._joined]
        return self.parts[0]

    @property
    def count(self) -> int:
        return sum(len(part.lines) for part in self.parts)

    @property
    def full_name(self) -> str:
        return f"{self.name} per {self.per}" if self.per else self.name


class ParsedLog:
    def __init__(self, path: Path, chosen: str = "", by_order: bool = False) -> None:
        self.path, self.chosen, self.by_order = path, chosen, by_order
        """`chosen` is the name that the user gave for the loss."""
        self.format = ""
        self.unit = "line"
        self.columns: dict[tuple[str, LineKind, str], Column] = {}
        self.others: dict[str, None] = {}
        """Some of the names that were ignored, for messages."""
        self.notes: list[str] = []
        self.epoch_headings: Rows | None = None
        """Lines that hold only an epoch number."""
        self.first_not_finite: tuple[int, str] | None = None
        """The first line whose text has a loss that is not finite, and that loss's name."""
        self.tail = ""
        """The number in which the file ends, if no line ending follows it."""
        self.templates: dict[frozenset[str], int] = {frozenset(): 0}
        self._values = 0

    def template(self, words: frozenset[str]) -> int:
        return self.templates.setdefault(words, len(self.templates))

    def wants(self, name: str) -> bool:
        if role(name) in ("loss", "top-1", "top-5", "seconds") or self.is_chosen(name):
            return True
        if len(self.others) < 12:
            self.others[one_line(name[:120])] = None
        return False

    def is_chosen(self, name: str) -> bool:
        chosen = self.chosen.casefold()
        return bool(chosen) and name.casefold() in (chosen, chosen.rpartition(" per ")[0] or chosen)

    def is_loss(self, name: str) -> bool:
        """Whether it is any loss, or the name that the user chose."""
        return role(name) == "loss" or self.is_chosen(name)

    def add(
        self, name: str, rows: Rows, kind: LineKind = LineKind.NUMBERED, per: str = ""
    ) -> Column:
        name = one_line(name[:120])
        if (key := (name.casefold(), kind, per)) not in self.columns:
            self.columns[key] = Column(name, kind, per)
        self.columns[key].parts.append(rows)
        self._values += len(rows.lines)
        self.check_size(len(self.columns))
        return self.columns[key]

    def check_size(self, names: int) -> None:
        if self._values > MAX_VALUES or names > _MAX_COLUMNS:
            raise CannotJudge(
                f"{self.path} is over the limit of {MAX_VALUES:,} values or {_MAX_COLUMNS} "
                "names. Keep the lines of the loss alone, or pick them with --pattern."
            )

    def note_cut_line(self, line: int) -> None:
        self.notes.append(f"its last line, {line}, is cut off, and was left out")

    def error(self, line: float, problem: str) -> CannotJudge:
        return CannotJudge(f"{self.path}, {self.unit} {int(line)}: {problem}")


def _joined(cells: tuple[Any, ...], sizes: list[int]) -> Array:
    if not any(isinstance(x, np.ndarray) for x in cells):
        same = all(x is cells[0] for x in cells)
        return np.broadcast_to(cells[0], sum(sizes)) if same else np.repeat(cells, sizes)
    arrays = [
        x if isinstance(x, np.ndarray) else np.full(size, x)
        for x, size in zip(cells, sizes, strict=True)
    ]
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def equal_groups(keys: Array) -> list[Array]:
    """For each distinct key, the indices at which it stands."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(keys[order][1:] != keys[order][:-1]) + 1)


def sample(texts: Any) -> Any:
    """A few hundred evenly spaced items of a long column."""
    return texts[:: max(1, len(texts) // _SAMPLE)]
