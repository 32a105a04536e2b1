"""What every reader fills: named columns of numbers, each with its line, step and epoch."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._errors import CannotJudge
from conformance._logs.names import printable, role

if TYPE_CHECKING:
    from conformance._contract import Array

MOST_VALUES = 2 * 10**7
_MOST_COLUMNS = 1000
_SAMPLE = 200
_NUMBER = re.compile(r"\s*[-+]?0*(\d*)(?:\.(\d*))?(?:[eE]([-+]?\d{1,3}))?\s*")


class Kind(IntEnum):
    """Of lines. A later kind serves only where the log has none of the earlier ones."""

    NUMBERED = 0
    UNNUMBERED = 1
    BAR = 2


@dataclass
class Digits:
    """How finely a column was printed: the most decimals, and the most significant digits."""

    decimals: int = -400
    significant: int = 0

    def see(self, texts: Iterable[str]) -> None:
        for found in filter(None, map(_NUMBER.fullmatch, texts)):
            whole, fraction = found[1], found[2] or ""
            self.decimals = max(self.decimals, len(fraction) - int(found[3] or 0))
            self.significant = max(self.significant, len((whole + fraction).lstrip("0")))

    def rounding(self, values: Array) -> Array:
        """Half a last digit, whether the format fixed the decimals or the significant digits."""
        if self.decimals == Digits.decimals:
            return np.zeros(len(values))
        sizes = np.abs(np.nan_to_num(values, nan=0, posinf=0, neginf=0))
        with np.errstate(divide="ignore"):
            last = np.floor(np.log10(sizes)) + 1 - self.significant
        return np.asarray(0.5 * 10.0 ** np.clip(last, min(-self.decimals, 300), 300))


@dataclass
class Column:
    name: str
    kind: Kind
    digits: Digits = field(default_factory=Digits)
    relative: float = 0.0
    """The rounding of a binary format."""
    parts: list[Array] = field(default_factory=list)

    def rows(self) -> Array:
        """Lines, values, steps, epochs and redrawn flags, in the file's order. NaN is unknown."""
        if len(self.parts) > 1:
            self.parts = [np.concatenate(self.parts, axis=1)]
        rows = self.parts[0]
        return rows[:, np.argsort(rows[0], kind="stable")] if (np.diff(rows[0]) < 0).any() else rows

    @property
    def count(self) -> int:
        return sum(part.shape[1] for part in self.parts)


class Sheet:
    def __init__(self, path: Path, chosen: str = "") -> None:
        self.path, self.chosen = path, chosen
        """`chosen` is the name that the user gave for the loss."""
        self.format = ""
        self.unit = "line"
        self.columns: dict[tuple[str, Kind], Column] = {}
        self.others: dict[str, None] = {}
        """Some of the names that were passed over."""
        self.notes: list[str] = []
        self.epoch_marks: list[Array] = []
        """Lines that only announce an epoch, and its number."""
        self.steps_per_epoch = 0
        self.tail = ""
        """The number in which the file ends, if no line ending follows it."""
        self._values = 0

    def wants(self, name: str) -> bool:
        if role(name) in ("loss", "top-1", "top-5", "seconds") or self.is_chosen(name):
            return True
        if len(self.others) < 12:
            self.others[printable(name[:120])] = None
        return False

    def is_chosen(self, name: str) -> bool:
        return bool(self.chosen) and name.casefold() == self.chosen.casefold()

    def add(
        self,
        name: str,
        lines: Any,
        values: Any,
        steps: Any = np.nan,
        epochs: Any = np.nan,
        *,
        kind: Kind = Kind.NUMBERED,
        redrawn: bool = False,
    ) -> Column:
        name = printable(name[:120])
        column = self.columns.setdefault((name.casefold(), kind), Column(name, kind))
        column.parts.append(
            np.array(np.broadcast_arrays(lines, values, steps, epochs, redrawn), float)
        )
        self._values += len(values)
        if self._values > MOST_VALUES or len(self.columns) > _MOST_COLUMNS:
            raise CannotJudge(
                f"{self.path} is over the limit of {MOST_VALUES:,} values or {_MOST_COLUMNS} "
                "names. Keep the lines of the loss alone."
            )
        return column

    def error(self, line: float, problem: str) -> CannotJudge:
        return CannotJudge(f"{self.path}, {self.unit} {int(line)}: {problem}")


def sample(texts: Any) -> Any:
    """Enough of a long column to learn its digits from."""
    return texts[:: max(1, len(texts) // _SAMPLE)]
