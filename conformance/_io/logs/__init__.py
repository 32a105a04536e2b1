"""Loss logs from anywhere: telling a file's format by its content, and reading it."""

import csv
import gc
import re
from pathlib import Path

import numpy as np

from conformance._core.errors import CannotJudge
from conformance._io.files import reading
from conformance._io.logs import (
    arrays,
    console,
    documents,
    events,
    frames,
    not_finite,
    numbers,
    patterns,
    tables,
    text,
    visualdl,
)
from conformance._io.logs.history import History, history_of
from conformance._io.logs.parsed import ParsedLog

MAX_BYTES = 2**31
_HEAD_BYTES, _HEAD_LINES = 2**16, 100
_RECORD_FORMATS = (events.FORMAT, visualdl.FORMAT)
_PACKED = {b"PK\x03\x04": "a zip or Excel file", b"\x1f\x8b": "gzipped", b"\x89PNG": "an image"}


def read_loss_log(path: Path, loss: str = "", by_order: bool = False, pattern: str = "") -> History:
    """`loss` names the training loss. If `pattern` matches nothing, the log is read as usual."""
    log = ParsedLog(path, loss, by_order)
    # Millions of short-lived rows would keep the cycle collector busy for half the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with reading(path), np.errstate(all="ignore"):
            _fill(log, pattern)
            return history_of(log)
    except CannotJudge as error:
        if pattern and log.format not in ("", patterns.FORMAT):
            raise CannotJudge(f"{patterns.unmatched(path)} Without it: {error}") from None
        raise
    except OverflowError:
        raise CannotJudge(f"{path} holds a number that is too large. Correct it.") from None
    except csv.Error as error:
        raise CannotJudge(f"{path} is not a whole table ({error}). Close its quotes.") from None
    finally:
        if collecting:
            gc.enable()


def _fill(log: ParsedLog, pattern: str) -> None:
    path, paths = log.path, [log.path]
    record_format = None
    if path.is_dir():
        for record_format in _RECORD_FORMATS:
            if paths := sorted(x for x in path.rglob(record_format.file_names) if x.is_file()):
                break
        else:
            raise CannotJudge(
                f"{path} holds no run, no TensorBoard events and no VisualDL records. "
                "Name a log file."
            )
    if not paths[0].is_file():
        raise CannotJudge(f"{path} is a pipe or a device. Save the log to a file.")
    if sum(x.stat().st_size for x in paths) > MAX_BYTES:
        raise CannotJudge(f"{path} is over the limit of {MAX_BYTES // 2**30} GiB. Cut it down.")
    with paths[0].open("rb") as file:
        start = file.read(64)
    if record_format := record_format or next(
        (x for x in _RECORD_FORMATS if x.is_header(start)), None
    ):
        frames.read(log, record_format, paths)
    elif start.startswith(arrays.MAGIC):
        arrays.read(log)
    elif kind := next((x for magic, x in _PACKED.items() if start.startswith(magic)), None):
        raise CannotJudge(f"{path} is {kind}. Unpack it, or save the losses as CSV.")
    else:
        if not (pattern and patterns.read(log, pattern)):
            _fill_from_text(log)
        not_finite.scan(log)
        log.tail = _last_number(path)


def _fill_from_text(log: ParsedLog) -> None:
    first = next((x for x in text.chunks(log.path) if x.strip()), None)
    if first is None:
        raise CannotJudge(f"{log.path} is empty.")
    head = text.decoded(first[:_HEAD_BYTES]).split("\n")[:_HEAD_LINES]
    if documents.is_lines(head):
        documents.read_lines(log)
    elif documents.is_document(head):
        if not documents.read_document(log):
            console.read(log)
    elif layout := tables.find_layout(head, log):
        tables.read(log, layout)
    elif (line := numbers.first_number_line(head)) and not numbers.opens_list(head):
        numbers.read_lines(log, line)
    elif numbers.is_list(head):
        numbers.read_list(log)
    else:
        console.read(log)


def _last_number(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 128))
        tail = re.search(rb"(?<![\d.])\d+\.?\d*\Z", file.read().replace(b"\0", b""))
    return tail[0].decode() if tail else ""
