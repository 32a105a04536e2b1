"""The reference's side of the check of a run's first loss."""

from functools import cache

import numpy as np

from conformance._core.contract import AnyBatch, Arrays
from conformance._io.inputs import make_setup
from conformance._io.recipes import Recipe
from conformance._runtime.progress import Progress
from conformance._spec.conventions import Conventions
from conformance._spec.models.network import Network
from conformance._spec.reference.loss import batch_loss
from conformance._spec.reference.noise import Noise
from conformance._training.checks.first_loss import ReferenceLoss


def reference_loss(
    recipe: Recipe, weights: Arrays, batch: AnyBatch, training: bool, progress: Progress
) -> ReferenceLoss:
    """Each variant is computed once, however many targets ask. It is NaN if memory runs out."""

    @cache
    def loss(dtype: str, conventions: Conventions, noise: float = 0.0, seed: int = 0) -> float:
        progress.show("the reference: the first loss")
        setup = make_setup(recipe, mode="", dtype=dtype, device="cpu", threads=1)
        network = Network.of(setup, training=training, conventions=conventions)
        rounding = Noise(noise, seed) if noise else None
        try:
            with np.errstate(all="ignore"):
                return batch_loss(network, weights, batch, dtype, rounding)
        except MemoryError:
            return np.nan
        finally:
            progress.clear()

    return loss
