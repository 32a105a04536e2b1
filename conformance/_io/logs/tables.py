"""CSV, TSV and columns separated by spaces or bars, with or without a title above."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance._core.contract import Array
from conformance._io.logs import records, text
from conformance._io.logs.cells import is_number
from conformance._io.logs.names import role
from conformance._io.logs.parsed import ParsedLog

_DELIMITERS = ("\t", ";", ",", "|", " ")
_RULE = re.compile(r"[-=+|:,;\s]*|\s*(#|```).*")
_ASSIGNS = re.compile(r"[:=]\s*\S")


@dataclass(frozen=True)
class TableLayout:
    delimiter: str
    names: list[str] | None
    width: int
    first_line: int
    """The line of the first data row, counting from 1."""


def find_layout(head: list[str], log: ParsedLog) -> TableLayout | None:
    """Find a header that names a loss above numeric rows, or else rows of numbers alone."""
    rows = [(n, line) for n, line in enumerate(head, 1) if re.search(r"\w", line)]
    for index, (_, line) in enumerate(rows[:-1]):
        for delimiter in _DELIMITERS:
            names = [name.strip() for name in next(_split([line.lstrip("# ")], delimiter), [])]
            if _is_header(names, log):
                below = list(_split([x for _, x in rows[index + 1 : index + 21]], delimiter))
                if not _is_header_of(names, below, delimiter, log):
                    continue
                fits = [_fits(cells, names, delimiter) for cells in below]
                if sum(fits) * 2 >= len(fits) and any(fits[:2]):
                    return TableLayout(delimiter, names, len(names), rows[index + 1][0])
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
                return TableLayout(delimiter, None, width, rows[0][0])
    return None


def read(log: ParsedLog, layout: TableLayout) -> None:
    log.format = "a table"
    for lines, numbers, chunk in text.numbered_lines(log.path):
        skip = (numbers < layout.first_line).sum()
        lines, numbers = lines[skip:], numbers[skip:]
        columns = _plain_columns(lines, layout)
        if columns is None:
            columns, numbers = _columns(log, lines, numbers, layout, chunk.endswith(b"\n"))
        if columns and layout.names:
            records.enter(log, dict(zip(_distinct(layout.names), columns, strict=True)), numbers)
        elif columns:
            records.enter_unnamed(log, columns, numbers)


def _plain_columns(lines: list[str], layout: TableLayout) -> list[Sequence[str]] | None:
    """The fast path, for rows that start with a digit, have every cell and have no quotes."""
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
    log: ParsedLog, lines: list[str], numbers: Array, layout: TableLayout, ended: bool
) -> tuple[list[Sequence[str]], Array]:
    rows = list(_split(lines, layout.delimiter))
    numbers = numbers[: len(rows)]  # A quoted cell may run over several lines.
    if not ended and rows and len(rows[-1]) < layout.width:
        log.note_cut_line(numbers[-1])
        rows.pop()
    kept = [i for i, row in enumerate(rows) if _is_data(row, layout, log, numbers[i])]
    padded = ([*map(str.strip, rows[i]), *[""] * layout.width][: layout.width] for i in kept)
    return list(zip(*padded, strict=True)), numbers[kept]


def _split(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        return (line.split() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)]


def _is_header(names: list[str], log: ParsedLog) -> bool:
    if any(is_number(name) for name in names if not log.is_chosen(name)):
        return False
    return any(_is_key_column(name, log) for name in names)


def _is_key_column(name: str, log: ParsedLog) -> bool:
    return role(name) in ("loss", "step") or (log.is_chosen(name) and not is_number(name))


def _is_header_of(names: list[str], below: list[list[str]], delimiter: str, log: ParsedLog) -> bool:
    """False for a title above the header, and for a console line such as "step: 1, loss: 2.5"."""
    if _is_header(below[0], log):
        return False
    if not any(_ASSIGNS.search(name) for name in names if not log.is_chosen(name)):
        return True
    if delimiter == " " and not {"loss", "step"} <= set(map(role, names)):
        return False
    key_columns = [index for index, name in enumerate(names) if _is_key_column(name, log)]
    rows = (row for row in below if list(map(str.strip, row)) != names)
    cells = [row[index] for row in rows for index in key_columns if index < len(row)]
    return not any(map(_ASSIGNS.search, cells)) and any(map(is_number, cells))


def _fits(cells: list[str], names: list[str], delimiter: str) -> bool:
    if len(names) == 1:
        lone = delimiter == _DELIMITERS[-1] or " " in names[0].strip()
        return lone and len(cells) == 1 and is_number(cells[0]) and not set(",;|") & set(names[0])
    numbers = [is_number(cell) for cell in cells]
    # On a console, words and numbers alternate.
    prose = any(role(x) or _ASSIGNS.search(x) for x in cells) and delimiter == " "
    return len(_trimmed(names)) <= len(cells) <= len(names) + 1 and any(numbers) and not prose


def _is_data(row: list[str], layout: TableLayout, log: ParsedLog, line: int) -> bool:
    """False for a repeated header, a horizontal rule, a comment and a blank row."""
    full = len(row) == layout.width
    if full and row[-1][:1].isdecimal() and row[0][:1] != "#" and row != layout.names:
        return True
    cells = _trimmed([cell.strip() for cell in row])
    blank = not any(map(is_number, cells)) and _RULE.fullmatch("".join(cells))
    if blank or (cells[0].startswith("# ")) or cells == _trimmed(layout.names or []):
        return False
    if len(cells) > layout.width or len(row) < len(_trimmed(layout.names or ["x"] * layout.width)):
        raise log.error(
            line,
            f"it has {len(row)} cells, but the table has {layout.width} columns. Correct or "
            "remove it. With decimal commas, set the cells apart by semicolons.",
        )
    return True


def _distinct(names: list[str]) -> list[str]:
    first = {name: index for index, name in reversed(list(enumerate(names)))}
    return [x if first[x] == i else f"{x} ({i + 1})" for i, x in enumerate(names)]
