"""Batches of seeded crops from the shipped photographs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from conformance._recipes import Recipe

if TYPE_CHECKING:
    from conformance._contract import Array

PHOTOS = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "retina", "rocket")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def crop_batches(recipe: Recipe) -> dict[str, Array]:
    """Each photograph is one class, so a few steps move top-1 and top-5 away from zero."""
    random = np.random.RandomState([recipe.seed, 1])
    photos = [_normalised(name) for name in PHOTOS]
    classes = random.permutation(recipe.model.classes)[: len(photos)].astype(np.int64)
    count, size = recipe.data.batch_size, recipe.data.image_size

    def draw() -> tuple[Array, Array]:
        # A shuffled cycle: a batch repeats no photograph before it has them all.
        chosen = np.resize(random.permutation(len(photos)), count)
        crops = []
        for index in chosen:
            top, left = random.randint(0, photos[index].shape[1] - size + 1, 2, dtype=np.int32)
            crops.append(photos[index][:, top : top + size, left : left + size])
        return np.stack(crops), classes[chosen]

    eval_images, eval_labels = draw()
    images, labels = zip(*(draw() for _ in range(recipe.steps)), strict=True)
    return {
        "images": np.stack(images),
        "labels": np.stack(labels),
        "eval_images": eval_images,
        "eval_labels": eval_labels,
    }


def _normalised(name: str) -> Array:
    with Image.open(Path(__file__).with_name("photos") / f"{name}.png") as picture:
        pixels = (np.asarray(picture) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
