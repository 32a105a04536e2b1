"""Batches from a user's images."""

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Catalogue, Split
from conformance._io.data.decoding import decode
from conformance._io.inputs.order import Shuffled
from conformance._io.inputs.views import view, view_less_mean
from conformance._io.recipes import Recipe


class Epochs(Shuffled):
    def __init__(self, recipe: Recipe, catalogue: Catalogue) -> None:
        super().__init__(recipe, catalogue.counts, catalogue.kind, "images")
        data, shards = recipe.data, recipe.parallel.shards
        self._catalogue, self.fingerprint = catalogue, catalogue.fingerprint()
        self.notes[1:1] = [catalogue.describe_classes(), *catalogue.notes]
        too_few = recipe.architecture.shard_problem(1, data.image_size)
        if too_few and self._used % data.batch_size == shards:
            if self._used == shards:
                raise CannotJudge(
                    f"one image of {data.image_size} px is too few to train on. Use more."
                )
            self.steps_per_epoch -= 1
            last = "image joins" if shards == 1 else f"{shards} images join"
            self.notes.append(f"each epoch's last {last} the batch before it")
        if catalogue.mean is not None and data.image_size > catalogue.mean.shape[1]:
            raise CannotJudge("mean.bin is 256 px wide. Lower --image-size, or move it away.")

    def _sample(
        self, split: Split, number: int, random: np.random.RandomState | None
    ) -> tuple[Array, np.int64]:
        sample, mean = self._catalogue.sample(split, number), self._catalogue.mean
        if mean is None:
            return view(decode(sample), self._data, random), np.int64(sample.label)
        return view_less_mean(decode(sample), self._data.image_size, mean), np.int64(sample.label)
