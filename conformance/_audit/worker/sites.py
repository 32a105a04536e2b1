"""Where in the user's script a call is made, and what its modules and parameters are called."""

import gc
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from conformance._audit.worker.as_python import AS_TYPED
from conformance._core.audit import Watcher

STATISTICS = ("running_mean", "._mean", "._variance")
"""How the names of batch norm's running statistics end."""
_CALLING = frozenset(("forward", "__call__", "_call_impl"))
_STANDARD = sysconfig.get_path("stdlib")


class Site(NamedTuple):
    module: Any
    """The innermost one whose forward is running."""
    source: str
    """The innermost line of the user's own."""
    library: str
    """The innermost line outside the framework, if that is in a library."""
    constructing: bool
    """Some object's ``__init__`` is running, outside any module's forward."""


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@cache
def _owner(file: str, package: str, frameworks: tuple[str, ...]) -> str:
    if package.startswith("conformance") or package in frameworks or file.startswith("<"):
        return "framework"
    if f"{os.sep}site-packages{os.sep}" in file or f"{os.sep}dist-packages{os.sep}" in file:
        return "library"
    return "framework" if file.startswith(_STANDARD) else "user"


def _owner_of(frame: FrameType, frameworks: tuple[str, ...]) -> str:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return _owner(frame.f_code.co_filename, package, frameworks)


def current_site(frameworks: tuple[str, ...], module_types: tuple[type, ...]) -> Site:
    module, lines, constructing = None, {"framework": ""}, False
    for frame in frames():
        code = frame.f_code
        if "user" not in lines and (owner := _owner_of(frame, frameworks)) not in lines:
            lines[owner] = f"{AS_TYPED.get(code.co_filename, code.co_filename)}:{frame.f_lineno}"
        if code.co_name in _CALLING and code.co_varnames[:1] == ("self",):
            constructing = False
            if module is None and isinstance(own := frame.f_locals.get("self"), module_types):
                module = own
        constructing |= code.co_name == "__init__"
    library = lines.get("library", "")
    return Site(module, lines.get("user", library), library * ("user" in lines), constructing)


class Names:
    """As ``named_parameters`` gives them. Several models are told apart by their variables."""

    def __init__(
        self, watchers: Sequence[Watcher], frameworks: Callable[[], tuple[str, ...]]
    ) -> None:
        self._watchers, self.frameworks = watchers, frameworks
        self._names: dict[int, tuple[Any, str]] = {}
        self.tensors: dict[str, Any] = {}
        """The models' parameters and buffers, in their order."""
        self.modules: list[Any] = []
        self.paths: dict[int, str] = {}
        """Of those modules. That of the only model is empty."""

    def of(self, thing: Any) -> str:
        """Of a module or a tensor. Empty if it has none."""
        if id(thing) not in self._names:
            self.refresh(thing)
        return self._names[id(thing)][1]

    def refresh(self, *things: Any, every_model: bool = False) -> None:
        """A model counts if it holds one of `things`, or something trained or named already."""
        variables, models = self._variables(), []
        optimized = [x for watcher in self._watchers for x in watcher.optimized() or ()]
        wanted = {*map(id, (*things, *optimized)), *self._names}
        for watcher in self._watchers:
            for root in _roots(watcher):
                parts = list(_parts(watcher, root, ""))
                trained = [x for _, x, is_tensor in parts if is_tensor and watcher.is_trained(x)]
                in_use = every_model or any(watcher.gradient(x) is not None for x in trained)
                if in_use or any(id(x) in wanted for _, x, _ in parts):
                    own = [x for name, x, _ in reversed(parts) if not name]
                    known = (variables[id(x)] for x in own if id(x) in variables)
                    models.append((next(known, type(own[0]).__name__), parts))
        several = sum(any(is_tensor for *_, is_tensor in parts) for _, parts in models) > 1
        self.tensors, self.modules, self.paths, named, titles = {}, [], {}, set(), []
        for title, parts in sorted(models, key=lambda x: (x[0], len(x[1]))):
            titles.append(title)
            title += f"#{titles.count(title)}" * (titles.count(title) > 1)
            is_titled = several or (len(parts) == 1 and len(models) > 1)
            for name, x, is_tensor in (part for part in parts if id(part[1]) not in named):
                path = ".".join(filter(None, (title, name))) if is_titled else name
                named.add(id(x))
                self._names[id(x)] = x, path or title
                if is_tensor:
                    self.tensors[path] = x
                else:
                    self.modules.append(x)
                    self.paths[id(x)] = path
        for number, x in enumerate(optimized):
            if id(x) not in named:
                self._names[id(x)] = x, (name := variables.get(id(x), f"parameter {number}"))
                self.tensors[name] = x
        for x in things:
            self._names.setdefault(id(x), (x, variables.get(id(x), "")))

    def _variables(self) -> dict[int, str]:
        """The outermost name wins, since a function may call anything `x`."""
        found: dict[int, str] = {}
        for frame in frames():
            if _owner_of(frame, self.frameworks()) == "user":
                for name, x in reversed([*frame.f_globals.items(), *frame.f_locals.items()]):
                    found |= {} if name == "self" else {id(x): name}
        return found


def _roots(watcher: Watcher) -> list[Any]:
    modules = [x for x in gc.get_objects() if issubclass(type(x), watcher.module_type)]
    inner = {id(x) for module in modules for x in watcher.submodules(module).values()}
    return [x for x in modules if id(x) not in inner]


def _parts(watcher: Watcher, module: Any, path: str) -> Iterator[tuple[str, Any, bool]]:
    yield path, module, False
    for name, tensor in watcher.tensors(module).items():
        yield f"{path}.{name}".lstrip("."), tensor, True
    for name, child in watcher.submodules(module).items():
        yield from _parts(watcher, child, f"{path}.{name}".strip("."))
