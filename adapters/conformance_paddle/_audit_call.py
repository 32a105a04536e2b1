"""Tensors to and from arrays, and one call of an audited script's by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

OPERATORS: dict[str, Any] = {"call": None}
"""A reproducer puts the script's call here."""


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2].lower()


def read(tensor: Any) -> Any:
    """A complex number is a pair, on a further axis."""
    if tensor.is_selected_rows() and tensor._is_initialized():
        rows = tensor.get_selected_rows()
        values = np.array(rows.get_tensor())
        array = np.zeros((rows.height(), *values.shape[1:]), values.dtype)
        np.add.at(array, rows.rows(), values)
        return array
    if not tensor.is_dense() or not (tensor._is_initialized() or 0 in tensor.shape):
        # A recurrent layer's dropout state has no values until its kernel gives it some.
        return np.zeros(0, "uint8") if tensor.dtype == paddle.uint8 else None
    array = np.array(tensor.numpy(), order="C")
    if tensor.dtype == paddle.bfloat16:
        return np.array(array.astype("uint32") << 16).view("float32")
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return array.astype("float32") if array.dtype == "float16" else array


def encoded(array: Any, dtype: str) -> Any:
    if "complex" in dtype:
        array = array[..., 0] + 1j * array[..., 1]
    if dtype != "bfloat16":
        return np.array(array, dtype, order="C")
    bits = np.array(array, "float32").view("uint32")
    return np.array((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, "uint16", order="C")


def make(array: Any, dtype: str, device: str, strides: Sequence[int] | None, trained: bool) -> Any:
    storage = array = encoded(array, dtype)
    if strides:
        places = np.tensordot(strides, np.indices(array.shape), 1)
        storage = np.zeros(places.max() + 1, array.dtype)
        storage[places] = array
    tensor = paddle.to_tensor(storage, place=device)
    if strides:
        tensor = paddle.as_strided(tensor, array.shape, strides).detach()
    tensor.stop_gradient = not trained
    return tensor


def gradients(outputs: list[Any], given: list[Any], inputs: list[Any]) -> list[Any]:
    return list(paddle.grad(outputs, inputs, given, allow_unused=True))


def _flat(x: Any) -> list[Any]:
    if isinstance(x, list | tuple):
        return [tensor for y in x for tensor in _flat(y)]
    return [x] if isinstance(x, paddle.Tensor) else []


def prepare(call: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    forms, wanted = call["options"]["forms"], call["options"]["wanted"]

    def run(arrays: dict[str, Any]) -> dict[str, Any]:
        inputs = [make(arrays[f"x{i}"], *form) for i, form in enumerate(forms)]
        outputs = dict(enumerate(_flat(OPERATORS["call"](*inputs))))
        if not wanted:
            return {f"y{i}": read(y) for i, y in outputs.items()}
        used = {i: y for i, y in outputs.items() if f"dy{i}" in arrays}
        given = [make(arrays[f"dy{i}"], dtype_of(y), y.place, None, False) for i, y in used.items()]
        (index,), trained = wanted, [i for i, form in enumerate(forms) if form[3]]
        every = gradients(list(used.values()), given, [inputs[i] for i in trained])
        found = every[trained.index(index)]
        return {f"d{index}": 0 * arrays[f"x{index}"] if found is None else read(found)}

    return run
