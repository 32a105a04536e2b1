"""Tensors to and from arrays, and one call of an audited script's by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import oneflow

OPERATORS: dict[str, Any] = {"call": None}
"""A reproducer puts the script's call here."""
# Taken before the audit wraps them.
_detach, _to = oneflow.Tensor.detach, oneflow.Tensor.to


def read(tensor: Any) -> Any:
    if tensor.is_lazy or tensor.is_global or tensor.dtype == oneflow.tensor_buffer:
        return None
    own = _detach(tensor)
    if own.dtype in (oneflow.float16, oneflow.bfloat16):
        own = _to(own, oneflow.float32)
    return np.array(own.numpy(), order="C")


def make(array: Any, dtype: str, device: str, strides: Sequence[int] | None, trained: bool) -> Any:
    storage = array = np.array(array, "float32" if dtype == "bfloat16" else dtype, order="C")
    if strides:
        places = np.tensordot(strides, np.indices(array.shape), 1)
        storage = np.zeros(places.max() + 1, array.dtype)
        storage[places] = array
    tensor = oneflow.tensor(storage).to(device, getattr(oneflow, dtype))
    if strides:
        tensor = oneflow.as_strided(tensor, array.shape, list(strides), 0).detach()
    return tensor.requires_grad_() if trained else tensor


def gradients(outputs: list[Any], given: list[Any], inputs: list[Any]) -> list[Any]:
    oneflow.autograd.backward(outputs, given)
    return [x.grad for x in inputs]


def _flat(x: Any) -> list[Any]:
    if isinstance(x, list | tuple | oneflow._oneflow_internal.TensorTuple):
        return [tensor for y in x for tensor in _flat(y)]
    return [x] if isinstance(x, oneflow.Tensor) else []


def prepare(call: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    forms, wanted = call["options"]["forms"], call["options"]["wanted"]

    def run(arrays: dict[str, Any]) -> dict[str, Any]:
        inputs = [make(arrays[f"x{i}"], *form) for i, form in enumerate(forms)]
        outputs = dict(enumerate(_flat(OPERATORS["call"](*inputs))))
        if not wanted:
            return {f"y{i}": read(y) for i, y in outputs.items()}
        used = {i: y for i, y in outputs.items() if f"dy{i}" in arrays}
        given = [oneflow.tensor(arrays[f"dy{i}"]).to(y.device, y.dtype) for i, y in used.items()]
        (index,) = wanted
        (found,) = gradients(list(used.values()), given, [inputs[index]])
        return {f"d{index}": 0 * arrays[f"x{index}"] if found is None else read(found)}

    return run
