"""A point is a float tensor that enters or leaves one call of a layer, the model or its loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

from conformance._core.user_model import UserModel

MODEL, LOSS = "<model>", "<loss>"
"""They stand for the layer in the names of the model's own outputs, and of its loss."""


def point(layer: str, call: int, side: str, index: int) -> str:
    """`side` is "input" or "output"."""
    return f"{layer}/{call}/{side}/{index}"


THE_LOSS = point(LOSS, 0, "output", 0)


def named_floats(model: UserModel, value: Any, path: str = "") -> dict[str, Any]:
    """The float tensors in it, through lists, tuples, tables and dataclasses, by their paths."""
    if (items := _items(value)) is None:
        return {path: value} if model.is_float(value) else {}
    found: dict[str, Any] = {}
    for key, item in items.items():
        found.update(named_floats(model, item, f"{path}.{key}" if path else str(key)))
    return found


def floats(model: UserModel, value: Any) -> list[Any]:
    return list(named_floats(model, value).values())


def replaced(model: UserModel, value: Any, take: Callable[[], Any]) -> Any:
    """The same structure, with a new tensor for each of `floats`, in that order."""
    if (items := _items(value)) is None or not floats(model, value):
        return take() if model.is_float(value) else value
    new = {key: replaced(model, x, take) for key, x in items.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return type(value)(list(new.values()))
    if hasattr(value, "_fields") or hasattr(value, "__dataclass_fields__"):
        return type(value)(**new)
    return new if hasattr(value, "default_factory") else type(value)(new)


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if hasattr(type(value), "__dataclass_fields__"):
        return {x.name: getattr(value, x.name) for x in dataclasses.fields(value) if x.init}
    return None
