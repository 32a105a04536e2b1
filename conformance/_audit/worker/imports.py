"""Acting on a module as soon as the script has imported it."""

import importlib.util
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from typing import Any


class AfterImport:
    """Calls `follow` with the name of each of these modules, once it has been imported."""

    def __init__(self, modules: Iterable[str], follow: Callable[[str], None]) -> None:
        self._left, self._follow, self._finding = list(modules), follow, False

    def __enter__(self) -> None:
        for name in [x for x in self._left if x in sys.modules]:
            self._imported(name)
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def _imported(self, name: str) -> None:
        if name in self._left:
            self._left.remove(name)
            self._follow(name)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._left or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader and spec.origin:
            execute: Callable[[Any], None] = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._imported(name)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
