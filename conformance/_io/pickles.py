"""Reading pickles without importing or running anything that they name.

Each name resolves to a reader of ours, or to a `Stub` that only stores its arguments.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import numpy as np

from conformance._core.contract import Array

MALFORMED = (AttributeError, LookupError, SyntaxError, TypeError, ValueError)
"""What Python and NumPy raise when loaded data does not have the expected structure."""


class Damaged(Exception):
    """The bytes are not a whole pickle."""


class Stub(dict[Any, Any]):
    """Stands in for any object. It holds the items that the pickle gave it, and its `state`."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Stub:
        return super().__new__(cls)

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, _: object) -> None:
        """Pickle calls this to fill a subclass of list. The items are not needed."""


def unpickle(
    file: IO[bytes],
    readers: Mapping[str, Callable[..., Any]] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """`readers` replace the functions of those dotted names. Python 2's strings stay bytes."""
    known = {**_STANDARD_READERS, **(readers or {})}

    # The pure-Python unpickler, since a damaged index makes the compiled one allocate gigabytes.
    class Unpickler(pickle._Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            dotted = f"{module}.{name}"
            # A new object each time, so that a pickle can alter nothing of ours.
            return (
                partial(known[dotted]) if dotted in known else type("", (Stub,), {"name": dotted})
            )

        def persistent_load(self, identity: Any) -> Any:
            return persistent(identity) if persistent else None

    try:
        return Unpickler(file, encoding="bytes").load()
    except Exception as error:
        raise Damaged(str(error) or "it ends too soon") from None


def as_array(value: Any) -> Array | None:
    """The NumPy array of numbers that `value` stands for, if it is one."""
    if not isinstance(value, Stub) or not value.name.startswith("numpy."):
        return None
    try:
        if value.name.endswith("._reconstruct"):
            *_, shape, dtype, fortran, content = value.state
            order = "F" if fortran else "C"
        elif value.name.endswith("._frombuffer"):
            content, dtype, shape, order = value.arguments[:4]
        elif value.name.endswith(".scalar"):
            (dtype, content), shape, order = value.arguments, (), "C"
        else:
            return None
        code = as_text(dtype.arguments[0])
        if code[0] not in "fiub":
            return None
        byte_order = as_text(dtype.state[1])
        return np.frombuffer(content, byte_order + code).reshape(shape, order=order)  # type: ignore[call-overload,no-any-return]
    except MALFORMED as error:
        raise Damaged(f"an array in it is not whole: {error}") from None


def as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _table(pairs: Any = ()) -> Stub:
    table = Stub()
    table.update(pairs)
    return table


_STANDARD_READERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # How protocol 2 writes bytes.
    "collections.OrderedDict": _table,
    "builtins.tuple": tuple,
    "__builtin__.tuple": tuple,
}
