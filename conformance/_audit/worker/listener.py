"""The events of a step, for the checks that span one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.sites import Site
from conformance._core.audit import Loss, Observed, Tensors, Watcher, Weight
from conformance._core.controls import Modules

_DEEPEST = 3
"""Of lists and dictionaries around a tensor."""


@dataclass(eq=False)
class ModuleCall:
    module: Any
    caller: "ModuleCall | None"
    watcher: Watcher
    modules: Modules
    arguments: Mapping[Any, Any]
    """By position or keyword. Like the result, they are there only while listeners are told."""
    result: Any = None
    kept: dict[Any, Any] = field(default_factory=dict)
    """What each listener wants back when the call ends."""

    def tensors(self, value: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any, Any]]:
        """Each with the way to it, and its values."""
        if isinstance(value, self.modules.tensor_type):
            if (values := self.modules.read(value)) is not None and values.size:
                yield key, value, values
        elif depth < _DEEPEST and isinstance(value, Mapping | list | tuple):
            for name, x in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self.tensors(x, f"{key}.{name}".lstrip("."), depth + 1)

    def activations(self, value: Any) -> Iterator[tuple[Any, Any]]:
        return ((x, y) for _, x, y in self.tensors(value) if y.dtype.kind == "f" and y.ndim > 1)

    @cached_property
    def output(self) -> tuple[Any, Any] | None:
        """The largest one, with its values."""
        return max(self.activations(self.result), key=lambda x: x[1].size, default=None)


class Listener:
    """It is told of audited steps, and of modules also while the audit waits for one to begin."""

    takes_updates_singly = False
    """Each update must end a step, as for comparing two runs."""

    def is_wanted(self) -> bool:
        """Asked once the first step begins. If not, it is told nothing."""
        return True

    def is_ready(self) -> bool:
        """Whether a call without a gradient may begin the first step."""
        return True

    def step_began(self) -> None: ...

    def entering(self, call: ModuleCall) -> None: ...

    def left(self, call: ModuleCall) -> None: ...

    def called(self, call: Observed, outputs: Tensors) -> None: ...

    def loss(self, loss: Loss, modules: Modules) -> None: ...

    def backward_began(self) -> None: ...

    def differentiated(self, call: Observed, given: Tensors) -> None:
        """`given` are its outputs' gradients."""

    def cast_reused(self, weight: Any) -> None: ...

    def backward_ended(self, losses: Tensors) -> None: ...

    def gradients_ready(self) -> None:
        """Before anything clips, unscales or applies them."""

    def rescaling(self, tensors: Sequence[Any], how: Mapping[str, Any]) -> None: ...

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        """What it returns is called after the optimizer's step."""
        return lambda: None

    def schedule_stepped(self) -> None: ...


class Host(Protocol):
    """The audit, as the sources of events and their listeners see it."""

    ledger: Ledger
    watchers: list[Watcher]
    audited: int
    failure: str
    judging: bool
    is_stray: bool

    @property
    def events(self) -> Any: ...

    @property
    def active(self) -> bool: ...

    @property
    def in_audited_step(self) -> bool: ...

    @property
    def in_backward(self) -> bool: ...

    @property
    def is_aside(self) -> bool: ...

    @property
    def is_paused(self) -> bool: ...

    def site(self) -> Site: ...

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]: ...

    def tell(self, event: Callable[[Listener], None], always: bool = False) -> None: ...
