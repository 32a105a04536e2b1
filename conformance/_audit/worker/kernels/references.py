"""``--reference NAME=FILE.py:FUNCTION``: a custom kernel's meaning, in plain operators."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from conformance._core.contract import Refused
from conformance._runtime.worker.users_code import load

REFERENCE = "its reference"
"""As `Observed.meaning`."""


def describe_unusable(error: Exception) -> str:
    text = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
    return f"has a reference that cannot be used: {text.splitlines()[0][:300].rstrip('.')}"


def reference_flag(name: str) -> str:
    return f"--reference {name}=FILE.py:FUNCTION"


class References:
    def __init__(self, given: Mapping[str, Any]) -> None:
        """Each is a function, or names one. It is loaded once the script has called its kernel."""
        self._given, self._loaded = dict(given), dict[str, Callable[..., Any]]()
        self._used: set[str] = set()

    @property
    def unused(self) -> list[str]:
        return [name for name in self._given if name not in self._used]

    def get(self, operator: str) -> Callable[..., Any] | None:
        """An operator goes by ``library::name`` too."""
        name = next((x for x in self._given if x.replace("::", ".") == operator), None)
        if name is None:
            return None
        self._used.add(name)
        return partial(self._call, name)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name not in self._loaded:
            own = self._given[name]
            self._loaded[name] = with_leading_arguments(own if callable(own) else _load(own))
        return self._loaded[name](*args, **kwargs)


def _load(spec: str) -> Any:
    """The script's own imports are to go on as before."""
    path, keeps_bytecode = list(sys.path), sys.dont_write_bytecode
    try:
        return load(spec)
    finally:
        sys.path[:], sys.dont_write_bytecode = path, keeps_bytecode


def with_leading_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reference may leave out a kernel's last arguments, such as its block size."""
    try:
        kinds = [x.kind for x in inspect.signature(function).parameters.values()]
    except ValueError:  # A built-in function.
        return function
    count = sum(x <= inspect.Parameter.POSITIONAL_OR_KEYWORD for x in kinds)
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return function
    return lambda *args, **kwargs: function(*args[:count], **kwargs)
