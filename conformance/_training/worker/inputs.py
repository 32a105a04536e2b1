"""A recipe's weights and batches, from the folder in which they are made once."""

from collections.abc import Generator
from pathlib import Path

import numpy as np

from conformance._core.arrays import batch_of
from conformance._core.contract import AnyBatch, Arrays


def stored_weights(folder: str | Path) -> Arrays:
    with np.load(Path(folder, "weights.npz")) as weights:
        return dict(weights)


class StoredBatches:
    def __init__(self, folder: str | Path) -> None:
        with np.load(Path(folder, "batches.npz")) as arrays:
            self._arrays = dict(arrays)
        self._steps = batch_of(self._arrays)

    def training(self, start: int = 0, stop: int | None = None) -> Generator[AnyBatch, None, None]:
        for step in range(len(self._steps.labels))[start:stop]:
            taken = slice(self._arrays["sizes"][step] if "sizes" in self._arrays else None)
            yield type(self._steps)(*(x[step, taken] for x in self._steps))

    def held_out(self) -> AnyBatch:
        return batch_of({name: self._arrays[f"eval_{name}"] for name in self._steps._fields})
