"""What modules take and give in a step, and the gradients of that.

Only a call of the model that a backward pass goes through counts. An evaluation does not.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.recording.moments import moments_of
from conformance._audit.worker.recording.record import Arrays, Step
from conformance._audit.worker.sites import Names
from conformance._core.contract import Array
from conformance._core.controls import Modules

_DEEPEST = 3
"""Of lists and dictionaries around a tensor."""
_OPTION = re.compile("[a-z_]{1,16}")
"""The texts that count as a module's settings. Any other may be a path or a secret."""


@dataclass
class _Point:
    module: Any
    caller: Any
    side: str
    line: str
    value: Array | None
    """None where a checkpointed region is recomputed."""
    slope: Array | None = None


@dataclass
class _Outermost:
    module: Any
    batch: Arrays
    points: list[_Point] = field(default_factory=list)


class Taps:
    def __init__(self, audit: Audit, modules: Modules) -> None:
        self._audit, self._modules = audit, modules
        self._calls: list[_Outermost] = []
        self._running: list[Any] = []
        modules.follow(self._around)

    def _around(self, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        audit = self._audit
        if audit.is_paused or audit.is_aside or audit.is_stray:
            return run(*args, **kwargs)
        if not self._running:
            self._calls.append(_Outermost(module, self._batch(dict(enumerate(args)) | kwargs)))
        points, caller = self._calls[-1].points, self._running[-1] if self._running else None
        see = partial(self._see, points, module, caller, audit.site().source)
        see("input", next(self._activations([args, kwargs]), None))
        self._running.append(module)
        try:
            result = run(*args, **kwargs)
        finally:
            self._running.pop()
        see("output", max(self._activations(result), key=lambda x: x[1].size, default=None))
        return result

    def _tensors(self, value: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any, Any]]:
        """Each with the way to it, and its values."""
        if isinstance(value, self._modules.tensor_type):
            if (values := self._modules.read(value)) is not None and values.size:
                yield key, value, values
        elif depth < _DEEPEST and isinstance(value, Mapping | list | tuple):
            for name, x in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._tensors(x, f"{key}.{name}".lstrip("."), depth + 1)

    def _activations(self, value: Any) -> Iterator[tuple[Any, Any]]:
        return ((x, y) for _, x, y in self._tensors(value) if y.dtype.kind == "f" and y.ndim > 1)

    def _batch(self, arguments: Mapping[Any, Any]) -> Arrays:
        given = () if self._audit.in_backward else self._tensors(arguments)
        with self._audit.paused():
            return {k: moments_of(y) for k, x, y in given if not self._modules.needs_gradient(x)}

    def _see(
        self, points: list[_Point], module: Any, caller: Any, line: str, side: str, found: Any
    ) -> None:
        if found:
            with self._audit.paused():
                value = None if self._audit.in_backward else moments_of(found[1])
            points.append(point := _Point(module, caller, side, line, value))
            self._modules.hook(found[0], self._audit.guarded(partial(self._see_slope, point)))

    def _see_slope(self, point: _Point, gradient: Any) -> None:
        if self._audit.is_paused or point.slope is not None or not self._audit.in_backward:
            return
        if (values := self._modules.read(gradient)) is not None and values.size:
            with self._audit.paused():
                point.slope = moments_of(values)

    def forget(self) -> None:
        """All but a call that is still running."""
        self._calls = self._calls[-1:] if self._running else []

    def enter(self, step: Step, names: Names, paired: Callable[[str], str | None]) -> None:
        """`paired` gives the path under which to record a module, if any."""
        trained = [x for x in self._calls if any(y.slope is not None for y in x.points)]
        step.values, step.slopes, step.batch = {}, {}, {}
        for call in trained:
            for key, x in call.batch.items() if call.module is trained[0].module else ():
                _add(step.batch, key, x)
            for point in call.points:
                path = names.paths.get(id(point.module))
                # A wrapper has the path of what it wraps.
                if path is None or path == names.paths.get(id(point.caller)):
                    continue
                if (common := paired(path)) is None:
                    continue
                _add(step.values, f"{common}:{point.side}", point.value)
                _add(step.slopes, f"{common}:{point.side}", point.slope)
                if common not in step.modules:
                    name = {"name": names.of(point.module), "line": point.line}
                    step.modules[common] = name | _described(point.module)


def _add(table: Arrays, key: str, moments: Array | None) -> None:
    if moments is not None:
        table[key] = table.get(key, 0) + moments


def _described(module: Any) -> dict[str, Any]:
    settings = {
        name.lstrip("_").replace("epsilon", "eps"): x
        for name, x in vars(module).items()
        if "name" not in name and "hook" not in name and _is_setting(x)
    }
    return {"class": type(module).__name__, "settings": {k: repr(x) for k, x in settings.items()}}


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(type(x) is int for x in value)
    return type(value) in (bool, int, float) or bool(
        type(value) is str and _OPTION.fullmatch(value)
    )
