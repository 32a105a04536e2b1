"""Replacing a framework's functions under every name that they go by, and putting them back."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""It is given the original, the arguments and the keywords."""


def as_class_method(method: Callable[..., Any]) -> Any:
    """Python 3.10's `classmethod` would give no class to a bound method."""
    return classmethod(lambda *args, **kwargs: method(*args, **kwargs))


class Patches:
    def __init__(self, shielded: Callable[..., Any]) -> None:
        """`shielded` is the auditor's."""
        self.on, self._shielded = False, shielded
        self._pairs: dict[int, tuple[Any, Any]] = {}
        """The original and its wrapper, by the id of either."""
        self._places: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
        self._scanned: set[str] = set()

    def add(self, owner: Any, name: str, around: Around, shield: bool = True) -> None:
        """Nothing changes if that function is wrapped there already."""
        original = vars(owner).get(name)
        if original is None or any(original is x for x in self._places.get((id(owner), name), ())):
            return

        def spread(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around(function, args, kwargs)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self.on:
                return original(*args, **kwargs)
            if not shield:
                return around(original, args, kwargs)
            return self._shielded(spread, original, *args, **kwargs)

        if isinstance(owner, ModuleType):
            self._pairs[id(wrapper)] = self._pairs.setdefault(id(original), (original, wrapper))
        self._place(owner, name, original, wrapper)

    def add_to_class(self, owner: type, name: str, method: Callable[..., Any]) -> None:
        """In a class method's place. `method` is given the class first."""
        self._place(owner, name, vars(owner)[name], as_class_method(method))

    def _place(self, owner: Any, name: str, original: Any, wrapper: Any) -> None:
        self._places[id(owner), name] = owner, original, wrapper
        if self.on:
            setattr(owner, name, wrapper)

    def switch(self, on: bool) -> None:
        """A function that the script has replaced since is left alone."""
        if on != self.on:
            self.on = on
            self._scan()
            for (_, name), (owner, original, wrapper) in self._places.items():
                if vars(owner).get(name) is (original if on else wrapper):
                    setattr(owner, name, wrapper if on else original)

    def _scan(self) -> None:
        """For the names that modules have imported."""
        for title in (sys.modules.keys() - self._scanned) | {"__main__"}:
            self._scanned.add(title)
            module = sys.modules.get(title)
            if type(module) is ModuleType and not title.startswith("conformance"):
                with suppress(RuntimeError):  # Another thread is importing it.
                    for name, x in vars(module).items():
                        if id(x) in self._pairs and (id(module), name) not in self._places:
                            own = x if x is not self._pairs[id(x)][0] else self._pairs[id(x)][1]
                            self._places[id(module), name] = module, self._pairs[id(x)][0], own
