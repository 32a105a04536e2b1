"""What a watcher may offer beyond watching, as its attribute `controls`."""

from collections.abc import Callable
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


@runtime_checkable
class RankControls(Protocol):
    """For a script that a launcher started several times."""

    loss_is_scaled: bool
    """The script multiplied or divided its last loss, so a sum over ranks may be meant."""

    def survey(self) -> None:
        """Look for the script's parallel wrappers, which the other methods then know of."""

    def is_gathering(self) -> bool:
        """A wrapper is in the middle of copying weights, so that setting them would be lost."""

    def lasting(self, tensor: Any) -> Any:
        """The parameter of which this may be a gathered copy."""

    def sharing(self, tensor: Any) -> str:
        """As a wrapper declares: "replicated" or "sharded" over all ranks, "other", or nothing."""

    def shard(self, tensor: Any) -> Shard | None:
        """None if this rank holds all of it."""

    def on_gradient(self, tensor: Any, seen: Callable[[Array], None]) -> Callable[[], None]:
        """`seen` gets this rank's own gradients, whole. What it returns removes the hook."""
