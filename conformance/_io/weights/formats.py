"""Reading named tensors from safetensors, Paddle's and OneFlow's pickles, and OneFlow's folders."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from conformance._core.contract import Array, Arrays
from conformance._core.errors import CannotJudge
from conformance._io.files import read_text
from conformance._io.pickles import Damaged, Stub, as_array, as_text, unpickle

ONEFLOW_PICKLE = "pickled_data"
_ONEFLOW_MARK = "__oneflow__"
_SAFETENSORS = {"F16": "<f2", "BF16": "bfloat16", "F32": "<f4", "F64": "<f8"}
_ONEFLOW = {"kFloat16": "<f2", "kBFloat16": "bfloat16", "kFloat": "<f4", "kDouble": "<f8"}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MAX_DEPTH = 24


def floats(content: bytes | bytearray, dtype: str | None) -> Array:
    """A flat array. Without `dtype` it holds raw bytes, for a tensor that is not of floats."""
    if dtype != "bfloat16":
        return np.frombuffer(content, dtype or "u1")
    return np.asarray(np.frombuffer(content, "<u2").astype("<u4") << 16).view("<f4")


def flatten(root: Any, as_tensor: Callable[[Any], Array | None]) -> Arrays:
    """The tensors in nested tables, or in a pickled module, under dotted names."""
    found: Arrays = {}
    seen = set()

    def visit(value: Any, at: tuple[str, ...]) -> None:
        if (tensor := as_tensor(value)) is not None:
            found[".".join(at)] = tensor
        elif isinstance(value, dict) and id(value) not in seen and len(at) < _MAX_DEPTH:
            seen.add(id(value))
            own = map(_state(value).get, _MODULE_TABLES)
            for table in (x for x in (value, *own) if isinstance(x, dict)):
                for key, item in table.items():
                    visit(item, (*at, as_text(key)))

    try:
        visit(root, ())
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Damaged(f"a tensor in it is not whole: {error}") from None
    return found


def read_safetensors(path: Path) -> Arrays:
    try:
        views = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call,unused-ignore]
    except safetensors.SafetensorError as error:
        raise Damaged(error) from None
    return {
        name: _shaped(view["data"], _SAFETENSORS.get(view["dtype"]), view["shape"])
        for name, view in views
    }


def read_pickle(path: Path) -> Arrays:
    """Paddle's, or the one file that OneFlow saves after 0.9."""

    def as_tensor(value: Any) -> Array | None:
        if {"data", "dtype"} <= set(state := _state(value)):
            value = state["data"]
        # Outside a plain state dictionary, Paddle saves a tensor as its name and its array.
        array = as_array(value[1] if isinstance(value, tuple) and len(value) == 2 else value)
        if array is not None and array.dtype == np.uint16:
            return _shaped(array.tobytes(), "bfloat16", array.shape)
        return array

    with path.open("rb") as file:
        root = unpickle(file)
    if isinstance(root, dict) and _ONEFLOW_MARK in root:
        if root.get("protocol_version") != 1:
            raise CannotJudge(
                f"{path} is in a OneFlow format other than version 1. Save it as safetensors."
            )
        root = root.get("data")
    return flatten(root, as_tensor)


def read_oneflow(folder: Path, most_bytes: int) -> Arrays:
    """Before 0.6 there was no pickle, and each tensor's folder had the tensor's name."""
    outs = list(folder.glob("*/out"))
    if not outs:
        raise CannotJudge(
            f"{folder} holds no model.safetensors and no OneFlow checkpoint. Name a file."
        )
    pickled = folder / ONEFLOW_PICKLE
    if sum(x.stat().st_size for x in (*outs, pickled) if x.exists()) > most_bytes:
        raise CannotJudge(
            f"{folder} is over the limit of {most_bytes // 2**30} GiB. Save the weights alone."
        )
    if not pickled.exists():
        return {out.parent.name: _oneflow_tensor(out.parent) for out in outs}

    def as_tensor(value: Any) -> Array | None:
        if list(state := _state(value)) != ["path"]:
            return None
        return _oneflow_tensor(folder / Path(state["path"]).name)

    with pickled.open("rb") as file:
        root = unpickle(file)
    return flatten(root.get("data") if isinstance(root, dict) else None, as_tensor)


def _oneflow_tensor(folder: Path) -> Array:
    meta = read_text(folder / "meta")
    kind = re.search(r"data_type:\s*(\w+)", meta)
    shape = [int(x) for x in re.findall(r"dim:\s*(\d+)", meta)]
    try:
        return _shaped((folder / "out").read_bytes(), _ONEFLOW.get(kind[1] if kind else ""), shape)
    except ValueError:
        raise Damaged(f"{folder / 'out'} does not have the size that `meta` gives") from None


def _state(value: Any) -> dict[Any, Any]:
    """The attributes of a pickled object."""
    return value.state if isinstance(value, Stub) and isinstance(value.state, dict) else {}


def _shaped(content: bytes, dtype: str | None, shape: Any) -> Array:
    flat = floats(content, dtype)
    return flat.reshape(shape) if dtype else flat
