"""Batches of seeded crops from the shipped photographs."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from conformance._core.contract import Array, Batch
from conformance._io.inputs.feed import Batches
from conformance._io.inputs.views import normalised
from conformance._io.recipes import Recipe

PHOTOS = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "retina", "rocket")


class Photographs:
    """Each photograph is one class, so a few steps move top-1 and top-5 away from zero."""

    steps_per_epoch = 0
    fingerprint = "photographs"

    def __init__(self, recipe: Recipe) -> None:
        self.notes: list[str] = []
        self._recipe = recipe
        self._photos = [self._load(name) for name in PHOTOS]

    def size(self, step: int) -> int:
        return self._recipe.data.batch_size

    def training(self, start: int, stop: int) -> Batches:
        yield from islice(self._draws(), 1 + start, 1 + stop)

    def validation(self) -> Batches:
        yield self.held_out()

    def held_out(self) -> Batch:
        return next(self._draws())

    def _draws(self) -> Iterator[Batch]:
        recipe, photos = self._recipe, self._photos
        random = np.random.RandomState([recipe.seed, 1])
        classes = random.permutation(recipe.model.classes)[: len(photos)].astype(np.int64)
        count, size = recipe.data.batch_size, recipe.data.image_size
        while True:
            # A shuffled cycle: a batch repeats no photograph before it has them all.
            chosen = np.resize(random.permutation(len(photos)), count)
            crops = []
            for index in chosen:
                top, left = random.randint(0, photos[index].shape[1] - size + 1, 2, dtype=np.int32)
                crops.append(photos[index][:, top : top + size, left : left + size])
            yield Batch(np.stack(crops), classes[chosen])

    def _load(self, name: str) -> Array:
        with Image.open(Path(__file__).with_name("photos") / f"{name}.png") as image:
            return normalised(np.asarray(image), self._recipe.data)
