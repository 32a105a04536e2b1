"""What a watcher may offer beyond watching, as its attributes `controls` and `modules`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from conformance._core.contract import Array

Shard = tuple[tuple[int, ...], tuple[int, ...]]
"""A tensor's whole shape, and where one rank's part of it starts."""


class Controls(Protocol):
    """For ``--against``."""

    def seed(self, number: int) -> None: ...

    def random_state(self) -> bytes:
        """It changes whenever the framework draws a random number."""

    def is_parameter(self, tensor: Any) -> bool:
        """Trained or frozen, but no buffer."""

    def write(self, tensor: Any, values: Array) -> None:
        """In place, and unseen by autograd. The values are those of the whole tensor."""


class Modules(Protocol):
    """For the invariants, and for naming the first module at which two runs part."""

    tensor_type: type

    def follow(self, around: Callable[[Any, Any, Any, Any], Any]) -> None:
        """While calls are watched, a module's becomes ``around(module, run, args, kwargs)``."""

    def read(self, tensor: Any) -> Any:
        """An array or a `Resident` one, of this rank's part. None if it has no dense values."""

    def needs_gradient(self, tensor: Any) -> bool: ...

    def hook(self, tensor: Any, seen: Callable[[Any], None]) -> None:
        """`seen` gets its gradient. A leaf is left alone."""

    def edge(self, tensor: Any) -> Any:
        """Its place in the autograd graph, for `slopes`. It need not keep the values."""

    def slopes(self, end: Any, index: tuple[Any, ...], sources: Sequence[Any]) -> list[Any] | None:
        """The sizes of the gradients, at these edges, of a weighted sum over that part of `end`.

        None if a further backward pass might change the training, as through a hook.
        """

    def is_transposed(self, module: Any) -> bool:
        """It is a linear layer that keeps its weight as [inputs, outputs]."""


@dataclass(frozen=True, kw_only=True)
class Collective:
    """One rank's part in a collective."""

    operator: str
    key: str
    """The same on each rank that takes part in this call, and in no other call."""
    ranks: Sequence[int]
    reduction: str = ""
    """ "sum", "avg", "max" or "min". Empty if it only moves values."""
    dtype: str = ""


class Traffic(Protocol):
    """Where a rank's communication is reported."""

    def sent(
        self, call: Collective, parts: Sequence[Array | None]
    ) -> Callable[[Sequence[Array | None]], None]:
        """`parts` has what goes to each of its ranks. What it returns is given what came from each,
        or their reduction, once the script uses that."""

    def paired(self, rank: int) -> None:
        """This rank sends to that one, or receives from it."""


@runtime_checkable
class RankControls(Protocol):
    """For a script that a launcher started several times."""

    loss_is_scaled: bool
    """The script multiplied or divided its last loss, so a sum over ranks may be meant."""

    def rank(self) -> tuple[int, int]:
        """This process's, and how many there are, by the framework's own distributed engine."""

    def follow_traffic(self, traffic: Traffic) -> None: ...

    def survey(self) -> None:
        """Look for the script's parallel wrappers, which the other methods then know of."""

    def is_gathering(self) -> bool:
        """A wrapper is in the middle of copying weights, so that setting them would be lost."""

    def lasting(self, tensor: Any) -> Any:
        """The parameter of which this may be a gathered copy."""

    def sharing(self, tensor: Any) -> str:
        """As declared: "replicated" or "sharded" for data parallelism over all ranks, "placed" on
        some ranks or for model parallelism, "other" if copies may part, or nothing."""

    def mesh(self, tensor: Any) -> list[int]:
        """The ranks that are declared to hold it, or parts of it."""

    def partial(self, tensor: Any) -> tuple[list[int], float] | None:
        """If its gradient is laid out in another way: over which ranks to sum that, and with what
        factor, so that it adds up over the shards as the tensor does."""

    def shard(self, tensor: Any, of_gradient: bool = False) -> Shard | None:
        """None if this rank holds all of it."""

    def on_gradient(self, tensor: Any, seen: Callable[[Array], None]) -> Callable[[], None]:
        """`seen` gets this rank's own gradients, whole. What it returns removes the hook."""
