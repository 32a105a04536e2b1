"""JSON and JSON Lines. Numbers are kept as text, since their digits matter."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io.logs import records, text
from conformance._io.logs.names import PART, is_training_loss, is_validation, loss_rank, role
from conformance._io.logs.parsed import ParsedLog


def _integer(digits: str) -> int | str:
    """`int` refuses thousands of digits, and the line would not pass for JSON."""
    return int(digits) if len(digits) < 20 else digits


_DECODER = json.JSONDecoder(parse_float=str, parse_constant=str, parse_int=_integer)
_QUICK = msgspec.json.Decoder(float_hook=str)
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_NOT_FINITE = re.compile(rb"(?<=[:,\[\s])(-?(?:NaN|nan|Infinity|inf))(?=\s*[,\]}])")
_AROUND = re.compile(rb"\A(\s*(```|//|#).*\n)+")
"""Comments above a document, and the fence that comes with a pasted one."""
_ROWS_AT_ONCE = 50_000
_MAX_DEPTH = 4
_MANY_KEYS = 32


def is_lines(head: list[str]) -> bool:
    """Whether most lines are JSON objects, or the only one is an object with a single loss."""
    rows = [_object(line) for line in head if line.strip()]
    objects = [row for row in rows if row is not None]
    if len(objects) == 1 and len(rows) <= 2:
        return any(role(key) == "loss" and isinstance(x, str) for key, x in objects[0].items())
    return len(objects) * 2 > len(rows)


def is_document(head: list[str]) -> bool:
    start = _AROUND.sub(b"", "\n".join(head[:20]).encode())
    return re.match(rb'\s*(\{\s*"|\[\s*\{\s*"|\[\s*\[[^][]*,)', start) is not None


def read_lines(log: ParsedLog) -> None:
    log.format = "JSON Lines"
    for rows, lines in _object_lines(log):
        records.enter(log, _columns_of(log, rows), lines)


def _object_lines(log: ParsedLog) -> Iterator[tuple[list[Any], Array]]:
    """The objects of a JSON Lines file, many at a time, and their line numbers."""
    for lines, numbers, chunk in text.numbered_lines(log.path):
        try:
            rows = _array(chunk.removesuffix(b"\n").replace(b"\n", b","))
            if len(rows) == len(lines) and set(map(type, rows)) == {dict}:
                yield rows, numbers
                continue
        except (ValueError, RecursionError):
            pass
        rows = list(map(_object, lines))
        for index in (i for i, row in enumerate(rows) if row is None and "{" in lines[i]):
            if index == len(lines) - 1 and lines[index].count("{") > lines[index].count("}"):
                log.note_cut_line(numbers[-1])
            elif re.match(r'\s*\{\s*"', lines[index]):
                raise log.error(numbers[index], "it is not a whole JSON object. Remove it.")
        kept = [index for index, row in enumerate(rows) if row is not None]
        yield [rows[index] for index in kept], numbers[kept]


def _columns_of(
    log: ParsedLog, rows: list[dict[str, Any]], above: str = ""
) -> dict[str, list[Any]]:
    keys = list(dict.fromkeys(chain.from_iterable(rows)))
    if len(keys) > _MANY_KEYS:
        # A column for each key would take quadratic time where every row brings a new one.
        kept = {k for row in rows for k, x in row.items() if _matters(log, above + k, x)}
        keys = [key for key in keys if key in kept]
        log.check_size(len(keys))
    for key in (x for x in keys if is_training_loss(x) and loss_rank(x) < PART):
        _fill_in(rows, key)
    columns: dict[str, list[Any]] = {}
    for key in keys:
        cells = list(map(dict.get, rows, repeat(key)))
        kinds = set(map(type, cells))
        if dict in kinds:
            nested = [x if isinstance(x, dict) else {} for x in cells]
            inner = _columns_of(log, nested, f"{above}{key}/")
            columns |= {f"{key}/{name}": own for name, own in inner.items()}
        if type(None) in kinds or dict in kinds:
            nulls = (key in row and not isinstance(row[key], dict) for row in rows)
            cells = [
                (x if x is not None else "") if y else None
                for x, y in zip(cells, nulls, strict=True)
            ]
        if role(key) == "loss" and int in kinds:
            cells = [str(x) if isinstance(x, int) else x for x in cells]
        columns[key] = cells
    return columns


def _matters(log: ParsedLog, name: str, value: Any) -> bool:
    if isinstance(value, dict) and name.count("/") < _MAX_DEPTH:
        return any(_matters(log, f"{name}/{key}", x) for key, x in value.items())
    return records.matters(log, name)


def _fill_in(rows: list[dict[str, Any]], loss: str) -> None:
    """Give a `null` loss to each row that has all the keys of a step except the loss."""
    if not all(map(dict.__contains__, rows, repeat(loss))):
        whole = {frozenset(row) for row in rows if loss in row}
        for row in rows:
            if row and loss not in row and frozenset((*row, loss)) in whole:
                row[loss] = None


def read_document(log: ParsedLog) -> bool:
    """False if other text follows the JSON, as in a console log that starts with its settings."""
    content = _AROUND.sub(b"", text.whole(log.path)).strip().removesuffix(b"```").rstrip()
    log.format, log.unit = "JSON", "item"
    if any(word in content for word in (b"NaN", b"nan", b"Inf", b"inf")):
        content = _NOT_FINITE.sub(rb'"\1"', content)
    try:
        _enter(log, "", content, 0)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        if "trailing characters" in str(error):
            return False
        raise CannotJudge(
            f"{log.path} is cut off or is not valid JSON ({error}). Save it again."
        ) from None
    return True


def _enter(log: ParsedLog, name: str, raw: Any, depth: int) -> None:
    """Only a part of a long array is ever turned into Python objects."""
    if _opens(raw, b"["):
        _enter_array(log, name, _ITEMS.decode(raw))
    elif _opens(raw, b"{") and depth < _MAX_DEPTH:
        table = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        if table and all(key.isdecimal() for key in table):
            _enter_array(log, name, list(table.values()), list(table))
            return
        counter = next((x for k, x in table.items() if role(k) == "step" and _opens(x, b"[")), None)
        steps = counter and _array(bytes(counter))[0]
        for key, value in table.items():
            inner = f"{name}/{key}" if name else key
            if _opens(value, b"[") and value is not counter:
                _enter_array(log, inner, _ITEMS.decode(value), steps)
            elif _opens(value, b"{"):
                _enter(log, inner, value, depth + 1)


def _enter_array(
    log: ParsedLog, name: str, items: list[Any], steps: Sequence[Any] | None = None
) -> None:
    counted = steps if steps and len(steps) == len(items) else None
    for start in range(0, len(items), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = _array(b",".join(items[part]))
        lines, own = np.arange(len(rows)) + start + 1, {"step": counted[part]} if counted else {}
        if all(isinstance(row, dict) for row in rows):
            cells = _columns_of(log, rows)
            if name and not any(role(key) == "loss" for key in cells) and "value" in cells:
                cells[name] = cells.pop("value")
            prefix = f"{name}/" if is_validation(name) else ""
            records.enter(log, own | {prefix + k: x for k, x in cells.items()}, lines)
        elif all(isinstance(row, list) and len(row) == len(rows[0]) > 1 for row in rows):
            if not name:
                records.enter_unnamed(log, list(zip(*rows, strict=True)), lines)
            elif len(rows[0]) == 2:
                counts, values = zip(*rows, strict=True)
                records.enter(log, {"step": counts, name: values}, lines)
        else:
            flat = ["nan" if row is None else str(row) if row == 0 else row for row in rows]
            records.enter(log, {**own, name or "loss": flat}, lines)


def _array(items: bytes) -> Any:
    try:
        return _QUICK.decode(b"[%b]" % items)
    except (msgspec.DecodeError, ValueError):  # msgspec refuses NaN and invalid UTF-8.
        return _DECODER.decode(f"[{text.decoded(items)}]")


def _opens(raw: Any, bracket: bytes) -> bool:
    return bytes(memoryview(raw)[:1]) == bracket


def _object(line: str) -> dict[str, Any] | None:
    try:
        found = _DECODER.decode(text.decoded(_NOT_FINITE.sub(rb'"\1"', line.encode())))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None
