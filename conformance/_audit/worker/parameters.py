"""What became of the script's parameters: which got gradients, and which optimizers moved them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from conformance._audit.worker.schedule import Schedule
from conformance._audit.worker.sites import Names
from conformance._core.audit import Watcher
from conformance._core.contract import Array
from conformance._core.text import some


class Parameters:
    def __init__(self, watchers: Sequence[Watcher], names: Names, schedule: Schedule) -> None:
        self._watchers, self._names, self._schedule = watchers, names, schedule
        self._with_gradient: set[str] = set()
        self._optimized: set[int] = set()
        self._are_named = False

    def see_gradients(self) -> Iterator[tuple[str, Array]]:
        """After a backward pass. Gives each gradient, with its parameter's name."""
        self._optimized |= set(map(id, self._schedule.optimized()))
        if not self._are_named:
            self._are_named = True
            self._names.refresh()
        for watcher in self._watchers:
            for name, tensor in self._names.tensors.items():
                if watcher.is_trained(tensor) and (found := watcher.gradient(tensor)) is not None:
                    self._with_gradient.add(name)
                    yield name, found

    def see_update(self, tensors: Iterable[Any]) -> None:
        """A gradient hook or `torch.func` leaves no gradient for a backward pass's end to see."""
        for tensor in tensors:
            self._optimized.add(id(tensor))
            self._with_gradient.add(self._names.of(tensor))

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

    def notices(self, has_optimizers: bool) -> Iterator[str]:
        trained = {k: id(x) for k, x in self._names.tensors.items() if self._is_trained(x)}
        had, waiting = self._with_gradient, set(map(id, self._schedule.idle()))
        if idle := [name for name, x in trained.items() if name not in had and x not in waiting]:
            yield f"never got a gradient: {some(idle)}"
        loose = [name for name, x in trained.items() if name in had and x not in self._optimized]
        if loose and has_optimizers:
            yield f"got a gradient, but is in no optimizer: {some(loose)}"
