"""All ranks as one trainer. Rank 0's worker makes each call, and tells the others to make it too.

They talk over channels of their own, so that no verdict rests on the collectives that it is about.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from conformance._core.arrays import checksum
from conformance._core.contract import AnyBatch, Array, Arrays, Evaluation, Setup, Taps
from conformance._runtime.worker.channel import Channel
from conformance._runtime.worker.service import Job, perform
from conformance._spec.models import model_of


class Rank:
    """One rank's part in each call, with arguments and results that a message can hold."""

    def __init__(self, trainer: Any, setup: Setup) -> None:
        self._trainer, self._model = trainer, model_of(setup)

    def call(self, method: str, arguments: list[Any]) -> Any:
        return getattr(self._trainer, method)(*arguments)

    def train_step(self, batch: Sequence[Array], tapped: bool) -> tuple[float, dict[str, Arrays]]:
        taps = Taps()
        return self._trainer.train_step(self._model.batch(*batch), taps if tapped else None), vars(
            taps
        )

    def evaluate(self, batch: Sequence[Array]) -> None:
        self._trainer.evaluate(self._model.batch(*batch))

    def checksums(self) -> dict[str, int]:
        return {name: checksum([self._trainer.read(name)]) for name in self._model.parameters}


class ParallelTrainer:
    """The loss and the taps are the whole batch's. All else is rank 0's."""

    def __init__(self, trainer: Any, setup: Setup, others: list[Channel]) -> None:
        self.own, self._rank, self._others = trainer, Rank(trainer, setup), others

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.own, name)
        return partial(self.on_each, name) if name in ("load", "resume", "load_scaler") else found

    def on_each(self, method: str, *arguments: Any) -> list[Any]:
        return self._all("call", method=method, arguments=arguments)

    def train_step(self, batch: AnyBatch, taps: Taps | None = None) -> float:
        losses, shards = zip(*self._all("train_step", batch=batch, tapped=bool(taps)), strict=True)
        for kind, joined in vars(taps).items() if taps else ():
            for name in list(shards[0][kind]):
                joined[name] = np.concatenate([shard[kind].pop(name) for shard in shards])
                if kind == "gradients":
                    joined[name] /= len(shards)
        return float(np.mean(losses))

    def evaluate(self, batch: AnyBatch, taps: Taps | None = None) -> Evaluation:
        self._tell("evaluate", batch=batch)
        result: Evaluation = self.own.evaluate(batch, taps)
        for channel in self._others:
            channel.receive()
        return result

    def evidence(self) -> str:
        """Any rank may have fallen back."""
        return f"{self.on_each('evidence')[0]}; {1 + len(self._others)} ranks"

    def differing(self) -> Iterator[tuple[str, int]]:
        """Each parameter that is not rank 0's bit for bit, the last first, and on which rank."""
        own, *others = self._all("checksums")
        for name in reversed(own):
            if ranks := [rank for rank, x in enumerate(others, 1) if x[name] != own[name]]:
                yield name, ranks[0]

    def _all(self, action: str, **arguments: Any) -> list[Any]:
        own = perform(self._rank, self._tell(action, **arguments))
        return [own, *(channel.receive() for channel in self._others)]

    def _tell(self, action: str, **arguments: Any) -> Job:
        request = {"action": action, "arguments": arguments}
        for channel in self._others:
            channel.send(request)
        return request
