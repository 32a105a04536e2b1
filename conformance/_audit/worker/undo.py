"""Running a user's code a second time without a trace: its Python state is put back."""

import contextlib
import io
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MOST_OBJECTS = 200_000


@contextlib.contextmanager
def unchanged(*roots: Any) -> Iterator[None]:
    """The containers, attributes, globals and closures that `roots` lead to, and random states."""
    restorers: list[Callable[[], Any]] = [partial(random.setstate, random.getstate())]
    restorers += [partial(np.random.set_state, np.random.get_state()), *_restorers(roots)]
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for restore in restorers:
            restore()


def _restorers(roots: tuple[Any, ...]) -> Iterator[Callable[[], Any]]:
    left, seen = deque(roots), dict[int, Any]()
    while left and len(seen) < _MOST_OBJECTS:
        if id(x := left.popleft()) in seen or isinstance(x, str | int | float | ModuleType):
            continue
        seen[id(x)] = x
        if str(type(x).__module__).startswith("conformance"):
            continue  # A wrapped function leads to the audit, which keeps what it finds.
        if isinstance(x, dict):
            yield partial(_put_back, x, dict(x))
            left += x.values()
        elif isinstance(x, list | set | deque | tuple):
            yield from [] if isinstance(x, tuple) else [partial(_refill, x, list(x))]
            left += x
        elif isinstance(x, MethodType):
            left += (x.__self__, x.__func__)
        elif isinstance(x, FunctionType):
            named = {k: x.__globals__[k] for k in x.__code__.co_names if k in x.__globals__}
            if "-packages" not in x.__code__.co_filename:
                yield partial(x.__globals__.update, named)
                left += named.values()
            left += (*(x.__closure__ or ()), vars(x))
        elif isinstance(x, CellType):
            with contextlib.suppress(ValueError):  # It is empty.
                yield partial(setattr, x, "cell_contents", x.cell_contents)
                left.append(x.cell_contents)
        elif isinstance(x, type):
            own = {k: y for k, y in vars(x).items() if not k.startswith("__")}
            yield partial(_reset, x, own)
            left += (getattr(y, "__func__", y) for k, y in own.items() if _may_change(k, y))
        elif isinstance(x, random.Random):
            yield partial(x.setstate, x.getstate())
        elif isinstance(x, np.random.Generator):
            yield partial(setattr, x.bit_generator, "state", x.bit_generator.state)
        elif isinstance(attributes := getattr(x, "__dict__", None), dict):
            left += (attributes, type(x)) if callable(x) else (attributes,)


def _may_change(name: str, value: Any) -> bool:
    return name == "forward" or isinstance(value, dict | list | set | deque)


def _put_back(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if len(table) != len(saved) or any(table.get(k, table) is not x for k, x in saved.items()):
        for key in table.keys() - saved.keys():
            dict.__delitem__(table, key) if type(table) is dict else table.pop(key)
        for key, value in saved.items():
            table[key] = value


def _refill(container: Any, saved: list[Any]) -> None:
    if len(container) != len(saved) or any(a is not b for a, b in zip(container, saved)):  # noqa: B905
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _reset(kind: type, saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)
