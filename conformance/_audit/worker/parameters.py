"""What became of the script's parameters: which got gradients, and which optimizers moved them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from conformance._audit.worker.invariants.twins import twins
from conformance._audit.worker.listener import Listener, ModuleCall
from conformance._audit.worker.schedule import Schedule
from conformance._audit.worker.sites import Names
from conformance._core.audit import Watcher
from conformance._core.contract import Array
from conformance._core.text import some

_MOST_UNNAMED, _SAMPLE = 64, 4096


class Parameters(Listener):
    def __init__(self, watchers: Sequence[Watcher], names: Names, schedule: Schedule) -> None:
        self._watchers, self._names, self._schedule = watchers, names, schedule
        self._with_gradient: set[int] = set()
        self._optimized: set[int] = set()
        self._are_named = False
        self._unnamed: dict[int, tuple[Watcher, Any]] = {}
        """The models that have run in this step, and have had no gradient yet."""
        self._entered: dict[int, Any] = {}
        self._callers: set[int] = set()
        """The modules that have run, and those of them that were seen to call others."""

    def step_began(self) -> None:
        self._unnamed = {}

    def entering(self, call: ModuleCall) -> None:
        if id(call.module) in self._names.paths or not self._are_named:
            self._entered[id(call.module)] = call.watcher
        if call.caller:
            self._callers.add(id(call.caller.module))
        elif id(call.module) not in self._names.paths and len(self._unnamed) < _MOST_UNNAMED:
            self._unnamed[id(call.module)] = call.watcher, call.module

    def _used(self) -> set[int]:
        """The tensors of the modules that have run. Those inside a compiled one cannot be seen."""
        found = set()
        for module in (x for x in self._names.modules if id(x) in self._entered):
            watcher, left = self._entered[id(module)], [module]
            while left:
                found |= set(map(id, watcher.tensors(own := left.pop()).values()))
                left += [] if id(module) in self._callers else watcher.submodules(own).values()
        return found

    def see_gradients(self) -> Iterator[tuple[str, Array]]:
        """After a backward pass. Gives each gradient, with its parameter's name."""
        self._optimized |= set(map(id, self._schedule.optimized()))
        if not self._are_named or any(_has_gradient(*x) for x in self._unnamed.values()):
            self._are_named = True
            self._names.refresh()
            self._entered |= {k: watcher for k, (watcher, _) in self._unnamed.items()}
            self._unnamed = {k: x for k, x in self._unnamed.items() if not _has_gradient(*x)}
        for watcher in self._watchers:
            for name, tensor in self._names.tensors.items():
                if watcher.is_trained(tensor) and (found := watcher.gradient(tensor)) is not None:
                    self._with_gradient.add(id(tensor))
                    yield name, found

    def see_update(self, tensors: Iterable[Any]) -> None:
        """A gradient hook or `torch.func` leaves no gradient for a backward pass's end to see."""
        for tensor in tensors:
            self._optimized.add(id(tensor))
            self._with_gradient.add(id(tensor))
            self._names.of(tensor)

    def _is_trained(self, tensor: Any) -> bool:
        return any(watcher.is_trained(tensor) for watcher in self._watchers)

    def updates(self) -> Iterator[dict[str, Any]]:
        """Of each optimizer. Those that never stepped count as one, without a name."""
        schedule = self._schedule
        in_use = (x for x in schedule.turns if not x.is_retired(schedule.plan.start))
        groups = [(x.name, x.parameters, x.taken, x.audited) for x in in_use]
        for name, parameters, taken, audited in [*groups, ("", schedule.idle(), 0, 0)]:
            if trained := list(filter(self._is_trained, parameters)):
                first = self._names.of(trained[0])
                yield {"optimizer": name, "first": first, "taken": taken, "audited": audited}

    def notices(self, has_optimizers: bool, saw_all: bool) -> Iterator[str]:
        """Unless it `saw_all` steps, a module that has not run may be waiting for its turn."""
        tensors, copies = self._names.tensors, self._copies() if has_optimizers else set()
        trained = {k: id(x) for k, x in tensors.items() if self._is_trained(x) and k not in copies}
        had, waiting = self._with_gradient, set(map(id, self._schedule.idle()))
        due = (set(trained.values()) if saw_all else self._used()) - waiting
        due &= self._optimized if has_optimizers else due
        if idle := [name for name, x in trained.items() if x not in had and x in due]:
            yield f"never got a gradient: {some(idle)}"
        loose = [name for name, x in trained.items() if x in had and x not in self._optimized]
        if loose and has_optimizers:
            yield f"got a gradient, but is in no optimizer: {some(loose)}"

    def _copies(self) -> set[str]:
        """The parameters of a model that stays close to a trained one, such as its average."""
        found = twins(self._names, self._optimized)
        return {k for pairs in found if self._are_close(pairs) for k in pairs}

    def _are_close(self, pairs: dict[str, str]) -> bool:
        """Two models that were drawn apart differ by about their own size."""
        tensors, read = self._names.tensors, self._watchers[-1].read
        name = max(pairs, key=lambda x: math.prod(tensors[x].shape))
        mine, theirs = (read(tensors[x]).reshape(-1)[:_SAMPLE] for x in (name, pairs[name]))
        mine, theirs = np.asarray(mine, np.float64), np.asarray(theirs, np.float64)
        return bool(np.linalg.norm(mine - theirs) <= np.linalg.norm(theirs) / 2)


def _has_gradient(watcher: Watcher, module: Any) -> bool:
    own = (x for x in watcher.tensors(module).values() if watcher.is_trained(x))
    return any(watcher.gradient(x) is not None for x in own) or any(
        _has_gradient(watcher, x) for x in watcher.submodules(module).values()
    )
