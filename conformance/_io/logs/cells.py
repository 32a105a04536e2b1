"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from conformance._core.contract import Array
from conformance._io.logs.parsed import ParsedLog

_WRAPPED = re.compile(
    r"(?:[\w.]+\()?[\[\s]*([^][(),]+?)[\]\s]*(?:,\s*\w+=.*)?\)|\[\s*([^\s,]+?)\s*\]"
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,. '\u202f])\d{3}(\1\d{3})*")
_UNDERFLOWING = re.compile(r"[1-9][\d.]*[eE]-")
"""Of a text that was read as zero."""
_FLOATS = msgspec.json.Decoder(list[float])
_WINDOWS = {"-nan(ind)": "nan", "nan(ind)": "nan"}
PLACEHOLDER = r"none|null|nil|undefined|#?n/a|<na>|\*{3,}|\?{2,}"
"""What is printed where a number is missing, or does not fit."""


def is_placeholder(cell: Any) -> bool:
    return re.fullmatch(PLACEHOLDER, str(cell).strip(), re.IGNORECASE) is not None


def plain(cell: Any) -> str:
    """The cell's text in the form that `float` reads, if it is a number."""
    if isinstance(cell, list) and len(cell) == 1:
        return plain(cell[0])
    text = str(cell).strip().removesuffix("%").strip()
    text = _WINDOWS.get(text.lower(), text)
    if found := _WRAPPED.fullmatch(text):
        return found[1] or found[2]
    mark = max(",.", key=text.rfind)
    if mark in text and _GROUPED.fullmatch(head := text.rpartition(mark)[0]) and mark not in head:
        return re.sub(r"[^-+\d]", "", head) + "." + text.rpartition(mark)[2]
    return text.replace(",", ".")


def is_number(cell: Any) -> bool:
    try:
        float(plain(cell))
    except ValueError:
        return False
    return "_" not in plain(cell)


def quick_floats(joined: str | bytes, count: int) -> Array | None:
    """Parse `count` comma-separated JSON numbers, several times faster than `float` does."""
    content = joined.encode(errors="replace") if isinstance(joined, str) else joined
    try:
        values = _FLOATS.decode(b"[%b]" % content)
    except msgspec.DecodeError:
        return None
    return np.fromiter(values, float, count) if len(values) == count else None


def quick_cells(cells: Sequence[Any]) -> Array | None:
    try:
        return quick_floats(",".join(cells), len(cells))
    except TypeError:
        return None


def to_values(log: ParsedLog, name: str, cells: Sequence[Any], lines: Array) -> tuple[Array, Any]:
    """The numbers, and their texts."""
    if (values := quick_cells(cells)) is not None:
        refuse_overflow(log, name, values, cells, lines)
        return values, cells
    try:
        values = np.fromiter(map(float, cells), float, len(cells))
    except (TypeError, ValueError, OverflowError):
        texts = list(map(plain, cells))
        try:
            values, cells = np.fromiter(map(float, texts), float, len(texts)), texts
        except ValueError:
            index = next(index for index, cell in enumerate(cells) if not is_number(cell))
            problem = f"{str(cells[index])[:40]!r} in {name!r} is not a number."
            raise log.error(lines[index], f"{problem} Correct or remove it.") from None
    refuse_overflow(log, name, values, cells, lines)
    return values, cells


def refuse_overflow(log: ParsedLog, name: str, values: Array, texts: Any, lines: Array) -> None:
    """A number beyond a float's range means a damaged file: a trainer would print `inf` or 0."""
    for index in np.flatnonzero(np.isinf(values)):
        if "inf" not in str(texts[index]).lower():
            problem = f"the number in {name!r} is too large for a float. Correct or remove it."
            raise log.error(lines[index], problem)
    for index in np.flatnonzero(values == 0):
        if _UNDERFLOWING.search(str(texts[index])):
            problem = f"the number in {name!r} is too small for a float. Correct or remove it."
            raise log.error(lines[index], problem)


def to_counts(log: ParsedLog, name: str, cells: Sequence[Any], lines: Array) -> Array:
    """Steps or epochs. An empty cell is NaN, and thousands may be grouped."""
    whole = cells and isinstance(cells[0], str) and "." not in "".join(map(str, cells))
    if whole and (values := quick_cells(cells)) is not None:
        return values
    try:
        return np.fromiter(map(int, cells), float, len(cells))
    except (TypeError, ValueError, OverflowError):
        texts = ["nan" if cell in ("", None) else str(cell).strip() for cell in cells]
    # "1.000" is a thousand only beside counts that have no decimals.
    if not any(re.search(r"[.,](\d{1,2}|\d{4,})$|^0[.,]", text) for text in texts):
        texts = [re.sub(r"\D", "", x) if _GROUPED.fullmatch(x) else x for x in texts]
    return to_values(log, name, [text.partition("/")[0] for text in texts], lines)[0]
