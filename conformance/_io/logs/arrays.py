"""NumPy's ``.npy``: an array of losses, or a dictionary as reprod_log saves it."""

import math
import re
import tokenize
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io.files import check_size
from conformance._io.logs import records
from conformance._io.logs.parsed import MAX_VALUES, ParsedLog, Rows
from conformance._io.logs.text import MAX_WHOLE_BYTES
from conformance._io.pickles import MALFORMED, Damaged, as_array, as_text, unpickle

MAGIC = b"\x93NUMPY"
_NUMBERED = re.compile(r"(.*?)[ _/-]*(\d+)")


def read(log: ParsedLog) -> None:
    log.format, log.unit = "a NumPy file", "item"
    check_size(log.path, log.path.stat().st_size, MAX_WHOLE_BYTES)
    try:
        with log.path.open("rb") as file:
            first = np.lib.format.read_magic(file) == (1, 0)
            read_header = getattr(np.lib.format, f"read_array_header_{1 if first else 2}_0")
            shape, fortran, dtype = read_header(file)
            if dtype.kind == "O":
                items = unpickle(file).state[-1]
                _enter(log, "", items[0] if shape == () else items)
            elif dtype.kind in "fiu" and math.prod(shape) <= MAX_VALUES:
                flat = np.frombuffer(file.read(), dtype)
                _enter_array(log, "", flat.reshape(shape, order="F" if fortran else "C"))
    except (Damaged, tokenize.TokenError, *MALFORMED) as error:
        raise CannotJudge(f"{log.path} is truncated or damaged ({error}). Save it again.") from None


def _enter(log: ParsedLog, name: str, value: Any, depth: int = 0) -> None:
    if (array := _numbers(value)) is not None:
        _enter_array(log, name, array)
    elif isinstance(value, dict) and depth < 3:
        # "loss_0", "loss_1", ... are one series.
        series: dict[str, dict[int, Array]] = {}
        for key, item in value.items():
            inner, array = f"{name}/{as_text(key)}".lstrip("/"), _numbers(item)
            if (found := _NUMBERED.fullmatch(inner)) and array is not None and array.size == 1:
                series.setdefault(found[1], {})[int(found[2])] = array.reshape(())
            else:
                _enter(log, inner, item, depth + 1)
        for stem, points in series.items():
            steps = sorted(points)
            values = np.array([points[step] for step in steps])
            _enter_array(log, stem, values, np.array(steps, float))


def _numbers(value: Any) -> Array | None:
    if isinstance(value, list) and value:
        items = [None if isinstance(x, list) else _numbers(x) for x in value]
        single = [x.reshape(()) for x in items if x is not None and x.size == 1]
        return np.array(single) if len(single) == len(items) else None
    return np.array(value, float) if isinstance(value, int | float) else as_array(value)


def _enter_array(log: ParsedLog, name: str, array: Array, steps: Any = np.nan) -> None:
    array = np.atleast_1d(array.squeeze())
    lines = np.arange(len(array)) + 1
    if array.dtype.kind == "f" and array.dtype.itemsize > np.dtype(float).itemsize:
        array = _in_float64(log, array)
    if array.ndim == 1 and len(array) and log.wants(name or "loss"):
        column = log.add(name or "loss", Rows(lines, array.astype(float), steps))
        column.relative = float(np.finfo(array.dtype).eps) / 2 if array.dtype.kind == "f" else 0
    elif array.ndim == 2 and not name and 0 < array.shape[1] <= 8:
        records.enter_unnamed(log, [list(map(repr, x)) for x in array.T.tolist()], lines)


def _in_float64(log: ParsedLog, array: Array) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        cast = array.astype(float)
    lost = (np.isinf(cast) != np.isinf(array)) | ((cast == 0) != (array == 0))
    if lost.any():
        problem = f"{array[lost][0]!s} does not fit a float64. Correct or remove it."
        raise log.error(np.argwhere(lost)[0, 0] + 1, problem)
    return cast
