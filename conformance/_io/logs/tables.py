"""CSV, TSV and columns set apart by spaces or bars, perhaps under a title."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance._core.arrays import Array
from conformance._io.logs import records, text
from conformance._io.logs.cells import is_number
from conformance._io.logs.names import role
from conformance._io.logs.sheet import Sheet

_DELIMITERS = ("\t", ";", ",", "|", " ")
_RULE = re.compile(r"[-=+|:,;\s]*|\s*(#|```).*")
_ASSIGNS = re.compile(r"[:=]\s*\S")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str] | None
    width: int
    first_line: int
    """Of the rows, counting from 1."""


def find_layout(head: list[str], sheet: Sheet) -> Layout | None:
    """A header that names a loss, above a row with a number; or else rows of numbers alone."""
    rows = [(n, line) for n, line in enumerate(head, 1) if re.search(r"\w", line)]
    for index, (_, line) in enumerate(rows[:-1]):
        for delimiter in _DELIMITERS:
            names = [name.strip() for name in next(_split([line.lstrip("# ")], delimiter), [])]
            if _is_header(names, sheet):
                below = list(_split([x for _, x in rows[index + 1 : index + 21]], delimiter))
                if not _heads(names, below, delimiter, sheet):
                    continue
                fits = [_fits(cells, names, delimiter) for cells in below]
                if sum(fits) * 2 >= len(fits) and any(fits[:2]):
                    return Layout(delimiter, names, len(names), rows[index + 1][0])
    rows = [(number, line) for number, line in rows if not _RULE.fullmatch(line)][:20]
    for delimiter in _DELIMITERS:
        split = [_trimmed(x) for x in _split([line for _, line in rows], delimiter)]
        split = split[:-1] if len(split) > 2 else split
        widths = set(map(len, split))
        if len(split) > 1 and len(widths) == 1 and 1 < (width := widths.pop()) <= 8:
            numeric = all(is_number(x) and "[" not in x for row in split for x in row)
            firsts = [row[0].strip() for row in split]
            counted = all(x.isdecimal() for x in firsts) and len(set(firsts)) == len(firsts)
            # "2,31" is a decimal comma, unless the 2 counts the rows.
            rising = counted and firsts == sorted(firsts, key=int)
            lone = delimiter == "," and all(x.isdecimal() for row in split for x in row)
            if numeric and (rising or not lone) and not rows[0][1].rstrip().endswith(","):
                return Layout(delimiter, None, width, rows[0][0])
    return None


def read(sheet: Sheet, layout: Layout) -> None:
    sheet.format = "a table"
    for lines, numbers, piece in text.numbered_lines(sheet.path):
        skip = (numbers < layout.first_line).sum()
        lines, numbers = lines[skip:], numbers[skip:]
        columns = _plain_columns(lines, layout)
        if columns is None:
            columns, numbers = _columns(sheet, lines, numbers, layout, piece.endswith(b"\n"))
        if columns and layout.names:
            records.enter(sheet, dict(zip(_distinct(layout.names), columns, strict=True)), numbers)
        elif columns:
            records.enter_unnamed(sheet, columns, numbers)


def _plain_columns(lines: list[str], layout: Layout) -> list[Sequence[str]] | None:
    """The quick way, if each row starts with a digit and has all its cells, without quotes."""
    delimiter, joined = layout.delimiter, layout.delimiter.join(lines)
    whole = {line.count(delimiter) for line in lines} == {layout.width - 1}
    if not whole or delimiter == " " or '"' in joined or " " + delimiter in joined:
        return None
    if not "".join({line[:1] or " " for line in lines}).isdecimal():
        return None
    if "." not in joined and delimiter != ",":
        joined = joined.replace(",", ".")
    cells = joined.split(delimiter)
    return None if " " in cells else [cells[x :: layout.width] for x in range(layout.width)]


def _columns(
    sheet: Sheet, lines: list[str], numbers: Array, layout: Layout, ended: bool
) -> tuple[list[Sequence[str]], Array]:
    rows = list(_split(lines, layout.delimiter))
    numbers = numbers[: len(rows)]  # A quoted cell may run over several lines.
    if not ended and rows and len(rows[-1]) < layout.width:
        sheet.note_cut_line(numbers[-1])
        rows.pop()
    kept = [i for i, row in enumerate(rows) if _is_data(row, layout, sheet, numbers[i])]
    padded = ([*map(str.strip, rows[i]), *[""] * layout.width][: layout.width] for i in kept)
    return list(zip(*padded, strict=True)), numbers[kept]


def _split(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        return (line.split() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)]


def _is_header(names: list[str], sheet: Sheet) -> bool:
    if any(is_number(name) for name in names if not sheet.is_chosen(name)):
        return False
    return any(_is_telling(name, sheet) for name in names)


def _is_telling(name: str, sheet: Sheet) -> bool:
    return role(name) in ("loss", "step") or (sheet.is_chosen(name) and not is_number(name))


def _heads(names: list[str], below: list[list[str]], delimiter: str, sheet: Sheet) -> bool:
    """It is no title above the header, and no console line such as "step: 1, loss: 2.5"."""
    if _is_header(below[0], sheet):
        return False
    if not any(_ASSIGNS.search(name) for name in names if not sheet.is_chosen(name)):
        return True
    if delimiter == " " and not {"loss", "step"} <= set(map(role, names)):
        return False
    telling = [index for index, name in enumerate(names) if _is_telling(name, sheet)]
    rows = (row for row in below if list(map(str.strip, row)) != names)
    cells = [row[index] for row in rows for index in telling if index < len(row)]
    return not any(map(_ASSIGNS.search, cells)) and any(map(is_number, cells))


def _fits(cells: list[str], names: list[str], delimiter: str) -> bool:
    if len(names) == 1:
        lone = delimiter == _DELIMITERS[-1] or " " in names[0].strip()
        return lone and len(cells) == 1 and is_number(cells[0]) and not set(",;|") & set(names[0])
    numbers = [is_number(cell) for cell in cells]
    # On a console, words and numbers alternate.
    prose = any(role(x) or _ASSIGNS.search(x) for x in cells) and delimiter == " "
    return len(_trimmed(names)) <= len(cells) <= len(names) + 1 and any(numbers) and not prose


def _is_data(row: list[str], layout: Layout, sheet: Sheet, line: int) -> bool:
    """A header that a restart repeats, a rule, a comment and a blank row are none."""
    full = len(row) == layout.width
    if full and row[-1][:1].isdecimal() and row[0][:1] != "#" and row != layout.names:
        return True
    cells = _trimmed([cell.strip() for cell in row])
    blank = not any(map(is_number, cells)) and _RULE.fullmatch("".join(cells))
    if blank or (cells[0].startswith("# ")) or cells == _trimmed(layout.names or []):
        return False
    if len(cells) > layout.width or len(row) < len(_trimmed(layout.names or ["x"] * layout.width)):
        raise sheet.error(
            line,
            f"it has {len(row)} cells, but the table has {layout.width} columns. Correct or "
            "remove it. With decimal commas, set the cells apart by semicolons.",
        )
    return True


def _distinct(names: list[str]) -> list[str]:
    first = {name: index for index, name in reversed(list(enumerate(names)))}
    return [x if first[x] == i else f"{x} ({i + 1})" for i, x in enumerate(names)]
