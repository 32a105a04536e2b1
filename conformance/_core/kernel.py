"""A call of a custom kernel, whose arithmetic the framework does not show, and what it means."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """Its tensors are the framework's, on their device, with floats in float64."""

    name: str
    dtype: str
    """The coarsest of its real tensors'."""
    inputs: Sequence[Any]
    """As they were before the call."""
    operands: Sequence[int]
    """The input that each tensor among its arguments is."""
    settings: Mapping[str, Any]
    """Its other arguments, by name."""
    outputs: Sequence[Any]
    again: Callable[[Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]]
    """Calls it on other values, with the script's dtypes, devices and strides. Returns those values
    as it got them, and its outputs."""
    written: Collection[int] = ()
    """The inputs that it declares to write to, which may be mere room for its results."""
    unstrided: Sequence[Any] = ()
    """If an input is not contiguous: the inputs as read by a kernel that takes them to be."""
    attention: Callable[..., Any] | None = None
    """``attention(query, key, value, scale, before, after, mask)``, in memory linear in the length.
    A query sees so many keys `before` and `after` its own, or all if that is None."""


@dataclass(frozen=True)
class Meaning:
    name: str
    function: Callable[[Sequence[Any]], list[Any]]
    """From the inputs to the first outputs, in the framework's plain operators."""
    outputs: int
    """How many it gives."""
    slip: str = ""
    """How the kernel was found to depart from it."""
