"""All ranks as one trainer. Rank 0's worker makes each call, and tells the others to make it too.

They talk over channels of their own, so that no verdict rests on the collectives that it is about.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from conformance._core.arrays import Array, Arrays
from conformance._core.contract import Batch, Evaluation, Part, Taps
from conformance._spec.models.network import PARAMETERS
from conformance._worker.channel import Channel


class ParallelTrainer:
    """The loss and the taps are the whole batch's. All else is rank 0's."""

    def __init__(self, trainer: Any, others: list[Channel]) -> None:
        self.own, self._others = trainer, others

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def load(self, values: Mapping[str, Array], velocities: Mapping[str, Array]) -> None:
        self._all("load", flatten({"value": values, "velocity": velocities}))

    def resume(self, count: int, state: Mapping[Part, Mapping[str, Array]]) -> None:
        self._all("resume", flatten(state), count=count)

    def load_scaler(self, scale: float, steps: int) -> None:
        self._all("load_scaler", {}, scale=scale, steps=steps)

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        replies = self._all("train_step", batch._asdict(), tapped=taps is not None)
        if taps is not None:
            shards = [arrays for _, arrays in replies]
            for key in list(shards[0]):
                kind, _, name = key.partition("/")
                whole = np.concatenate([shard.pop(key) for shard in shards])
                if kind == "gradients":
                    whole /= len(shards)
                getattr(taps, kind)[name] = whole
        return float(np.mean([reply["loss"] for reply, _ in replies]))

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        self._tell("evaluate", batch._asdict(), {})
        result: Evaluation = self.own.evaluate(batch, taps)
        for channel in self._others:
            channel.receive()
        return result

    def evidence(self) -> str:
        """Any rank may have fallen back."""
        proof = self._all("evidence", {})[0][0]["text"]
        return f"{proof}; {1 + len(self._others)} ranks"

    def strays(self) -> Iterator[tuple[str, int]]:
        """Each parameter that is not rank 0's bit for bit, the last first, and on which rank."""
        own, *others = (reply for reply, _ in self._all("checksums", {}))
        for name in reversed(PARAMETERS):
            if ranks := [rank for rank, x in enumerate(others, 1) if x[name] != own[name]]:
                yield name, ranks[0]

    def read_each(self, name: str, part: Part) -> list[Array]:
        return [arrays[name] for _, arrays in self._all("read", {}, name=name, part=part)]

    def _all(self, action: str, arrays: Arrays, **more: Any) -> list[tuple[Any, Arrays]]:
        self._tell(action, arrays, more)
        own = perform(self.own, arrays, action, **more)
        return [own, *(channel.receive() for channel in self._others)]

    def _tell(self, action: str, arrays: Arrays, more: dict[str, Any]) -> None:
        for channel in self._others:
            channel.send({"action": action, **more}, arrays)


def perform(trainer: Any, arrays: Arrays, action: str, **more: Any) -> tuple[Any, Arrays]:
    """One rank's part in a call."""
    match action:
        case "load":
            parts = unflatten(arrays)
            trainer.load(parts.get("value", {}), parts.get("velocity", {}))
        case "resume":
            trainer.resume(more["count"], unflatten(arrays))
        case "load_scaler":
            trainer.load_scaler(more["scale"], more["steps"])
        case "train_step":
            taps = Taps()
            loss = trainer.train_step(Batch(**arrays), taps if more["tapped"] else None)
            return {"loss": loss}, flatten(vars(taps))
        case "evaluate":
            trainer.evaluate(Batch(**arrays))
        case "evidence":
            return {"text": trainer.evidence()}, {}
        case "checksums":
            whole = ((x, np.ascontiguousarray(trainer.read(x))) for x in PARAMETERS)
            return {name: zlib.crc32(array.data) for name, array in whole}, {}
        case "read":
            return {}, {more["name"]: trainer.read(more["name"], more["part"])}
        case _:
            raise ValueError(f"rank 0 asked for {action!r}")
    return {}, {}


def flatten(tables: Mapping[Any, Mapping[str, Array]]) -> Arrays:
    return {f"{kind}/{name}": x for kind, own in tables.items() for name, x in own.items()}


def unflatten(arrays: Arrays) -> dict[str, Arrays]:
    tables: dict[str, Arrays] = {}
    for key, array in arrays.items():
        kind, _, name = key.partition("/")
        tables.setdefault(kind, {})[name] = array
    return tables
