"""A port is a float tensor that goes into or comes out of one call of a layer, or of the model."""

from collections.abc import Callable
from typing import Any

from conformance._core.user_model import UserModel

MODEL = "<model>"
"""Stands for the layer in the names of the model's own outputs."""


def point(layer: str, call: int, side: str, index: int) -> str:
    """`side` is "input" or "output"."""
    return f"{layer}/{call}/{side}/{index}"


def floats(model: UserModel, value: Any) -> list[Any]:
    """The float tensors in it, through lists, tuples and tables."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in floats(model, item)]
    return [value] if model.is_float(value) else []


def replaced(model: UserModel, value: Any, take: Callable[[], Any]) -> Any:
    """The same structure, with a new tensor for each of `floats`, in that order."""
    if isinstance(value, dict):
        return type(value)(**{key: replaced(model, x, take) for key, x in value.items()})
    if isinstance(value, list | tuple):
        items = [replaced(model, x, take) for x in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return take() if model.is_float(value) else value
