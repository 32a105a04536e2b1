"""What every source of batches offers."""

from collections.abc import Generator
from typing import Protocol

from conformance._core.contract import AnyBatch

Batches = Generator[AnyBatch, None, None]


class Feed(Protocol):
    """Its batches depend only on the recipe, the data and the step."""

    steps_per_epoch: int
    """Zero where there are no epochs."""
    fingerprint: str
    notes: list[str]
    """What a user should know about the data."""

    def size(self, step: int) -> int:
        """The samples in that step's batch."""

    def training(self, start: int, stop: int) -> Batches: ...

    def validation(self) -> Batches: ...

    def held_out(self) -> AnyBatch:
        """The first validation batch, which a golden evaluates before and after training."""
