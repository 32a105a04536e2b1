"""A recipe's weights and batches, from the folder in which they are made once."""

from collections.abc import Generator
from pathlib import Path

import numpy as np

from conformance._core.contract import Arrays, Batch


def stored_weights(folder: str | Path) -> Arrays:
    with np.load(Path(folder, "weights.npz")) as weights:
        return dict(weights)


class StoredBatches:
    def __init__(self, folder: str | Path) -> None:
        with np.load(Path(folder, "batches.npz")) as arrays:
            self._arrays = dict(arrays)

    def training(self, start: int = 0, stop: int | None = None) -> Generator[Batch, None, None]:
        arrays = self._arrays
        for step in range(len(arrays["labels"]))[start:stop]:
            taken = slice(arrays["sizes"][step] if "sizes" in arrays else None)
            yield Batch(*(arrays[name][step, taken] for name in Batch._fields))

    def held_out(self) -> Batch:
        return Batch(*(self._arrays[f"eval_{name}"] for name in Batch._fields))
