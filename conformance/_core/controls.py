"""What a watcher may offer beyond watching: as its `controls`, or as methods of its own."""

from collections.abc import Callable
from typing import Any, Protocol

from conformance._core.contract import Array


class Controls(Protocol):
    """For ``--against``. The first two are enough."""

    def seed(self, number: int) -> None: ...

    def write(self, tensor: Any, values: Array) -> None:
        """In place, and unseen by autograd. The values are those of the whole tensor."""

    def random_state(self) -> bytes:
        """It changes whenever the framework draws a random number."""


class RankControls(Protocol):
    """For a script that a launcher started several times."""

    loss_is_scaled: bool
    """The script multiplied or divided its last loss, so a sum over ranks may be meant."""

    def gather(self, data: bytes, seconds: float) -> list[bytes] | None:
        """Every rank's. None if the script has no process group. It raises if a rank is lost."""

    def survey(self) -> None:
        """Look for the script's parallel wrappers, which the other methods then know of."""

    def lasting(self, tensor: Any) -> Any:
        """The parameter of which this may be a gathered copy."""

    def sharing(self, tensor: Any) -> str:
        """As a wrapper declares: "replicated" or "sharded" over all ranks, "other", or "" if none."""

    def shard(self, tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The whole shape and where this rank's part starts, if it holds only a part."""

    def on_gradient(self, tensor: Any, seen: Callable[[Array], None]) -> Callable[[], None]:
        """`seen` gets this rank's own gradients, whole. What it returns removes the hook."""
