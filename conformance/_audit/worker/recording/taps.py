"""What modules take and give in a step, and the gradients of that.

Only a call of the model that a backward pass goes through counts. An evaluation does not.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.listener import ModuleCall
from conformance._audit.worker.recording.moments import moments_of
from conformance._audit.worker.recording.record import Arrays, Step
from conformance._audit.worker.sites import Names
from conformance._core.contract import Array
from conformance._core.controls import Modules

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
    def __init__(self, audit: Audit) -> None:
        self._audit, self._calls = audit, list[_Outermost]()

    def entering(self, call: ModuleCall) -> None:
        if not call.caller or not self._calls:
            given = () if self._audit.in_backward else call.tensors(call.arguments)
            batch = {k: moments_of(y) for k, x, y in given if not call.modules.needs_gradient(x)}
            self._calls.append(_Outermost(call.module, batch))
        call.kept[self] = self._audit.site().source
        self._see(call, "input", next(call.activations(call.arguments), None))

    def left(self, call: ModuleCall) -> None:
        if self in call.kept:
            self._see(call, "output", call.output)

    def _see(self, call: ModuleCall, side: str, found: tuple[Any, Any] | None) -> None:
        if found:
            value = None if self._audit.in_backward else moments_of(found[1])
            point = _Point(
                call.module, call.caller and call.caller.module, side, call.kept[self], value
            )
            self._calls[-1].points.append(point)
            see = partial(self._see_slope, call.modules, point)
            call.modules.hook(found[0], self._audit.guarded(see))

    def _see_slope(self, modules: Modules, point: _Point, gradient: Any) -> None:
        if self._audit.is_paused or point.slope is not None or not self._audit.in_backward:
            return
        if (values := modules.read(gradient)) is not None and values.size:
            with self._audit.paused():
                point.slope = moments_of(values)

    def forget(self) -> None:
        """All but a call that is still running."""
        self._calls = self._calls[-1:] if self._audit.events.running else []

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
