"""Loss logs from anywhere: telling a file's format by its content, and reading it."""

import csv
import gc
import re
from pathlib import Path

import numpy as np

from conformance._errors import CannotJudge
from conformance._logs import arrays, console, documents, events, numbers, tables, text
from conformance._logs.history import History, choose
from conformance._logs.sheet import Sheet

MOST_BYTES = 2**31
_HEAD_BYTES, _HEAD_LINES = 2**16, 100
_PACKED = {b"PK\x03\x04": "a zip or Excel file", b"\x1f\x8b": "gzipped", b"\x89PNG": "a picture"}


def read_loss_log(path: Path, loss: str = "", by_order: bool = False) -> History:
    """`loss` names the training loss. A folder is taken for TensorBoard's."""
    sheet = Sheet(path, loss)
    # Millions of short-lived rows would keep the cycle collector busy for half the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with np.errstate(all="ignore"):
            _fill(sheet)
            return choose(sheet, by_order)
    except OSError as error:
        raise CannotJudge(f"cannot read {error.filename or path}: {error.strerror}.") from None
    except csv.Error as error:
        raise CannotJudge(f"{path} is not a whole table ({error}). Close its quotes.") from None
    finally:
        if collecting:
            gc.enable()


def _fill(sheet: Sheet) -> None:
    path = sheet.path
    paths = sorted(x for x in path.rglob("*tfevents*") if x.is_file()) if path.is_dir() else [path]
    if not paths:
        raise CannotJudge(f"{path} holds no run and no TensorBoard events. Name a log file.")
    if not paths[0].is_file():
        raise CannotJudge(f"{path} is a pipe or a device. Save the log to a file.")
    if sum(x.stat().st_size for x in paths) > MOST_BYTES:
        raise CannotJudge(f"{path} is over the limit of {MOST_BYTES // 2**30} GiB. Cut it down.")
    with paths[0].open("rb") as file:
        start = file.read(64)
    if path.is_dir() or events.is_event_file(start):
        events.read(sheet, paths)
    elif start.startswith(arrays.MAGIC):
        arrays.read(sheet)
    elif kind := next((x for magic, x in _PACKED.items() if start.startswith(magic)), None):
        raise CannotJudge(f"{path} is {kind}. Unpack it, or save the losses as CSV.")
    else:
        _fill_from_text(sheet)


def _fill_from_text(sheet: Sheet) -> None:
    first = next((x for x in text.pieces(sheet.path) if x.strip()), None)
    if first is None:
        raise CannotJudge(f"{sheet.path} is empty.")
    head = text.decoded(first[:_HEAD_BYTES]).split("\n")[:_HEAD_LINES]
    if documents.is_lines(head):
        documents.read_lines(sheet)
    elif documents.is_document(head):
        if not documents.read_document(sheet):
            console.read(sheet)
    elif layout := tables.find_layout(head, sheet):
        tables.read(sheet, layout)
    elif (line := numbers.first_number_line(head)) and not numbers.opens_list(head):
        numbers.read_lines(sheet, line)
    elif numbers.is_list(head):
        numbers.read_list(sheet)
    else:
        console.read(sheet)
    with sheet.path.open("rb") as file:
        file.seek(max(0, sheet.path.stat().st_size - 128))
        tail = re.search(rb"(?<![\d.])\d+\.?\d*\Z", file.read().replace(b"\0", b""))
    sheet.tail = tail[0].decode() if tail else ""
