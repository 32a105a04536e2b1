"""Making a golden: the reference's run, its variants, and the noise that sets its bounds."""

from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from conformance._core.axes import FULL, stored_as
from conformance._core.errors import CannotJudge
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.divergences import load_divergences
from conformance._io.goldens.golden import Envelope, Golden
from conformance._io.inputs import make_setup
from conformance._io.recipes import Recipe
from conformance._io.runs.run import Trajectory
from conformance._io.targets import REFERENCE
from conformance._judge.noise import METHODS
from conformance._spec.conventions import (
    FLOORED_LOGITS,
    LOGIT_FLOOR,
    Conventions,
    of_update,
    subsets,
)
from conformance._spec.models import model_of
from conformance._training.checks.envelope import envelope
from conformance._training.pool import Pool, RunRequest, Variation


def reference_request(recipe: Recipe, conventions: Conventions = ()) -> RunRequest:
    return RunRequest(REFERENCE, recipe, "float64", Variation(conventions))


def relevant_conventions(recipe: Recipe, floored: bool = False) -> Conventions:
    """`floored` says that the recipe's losses reach the floor on logits."""
    setup = make_setup(recipe, mode="", dtype="float64", device="cpu", threads=1)
    of_model = model_of(setup).conventions(setup)
    return tuple(sorted([*of_model, *of_update(setup), *[FLOORED_LOGITS] * floored]))


def reaches_floor(recipe: Recipe, pool: Pool) -> bool:
    def losses(*conventions: str) -> NDArray[np.float64]:
        trajectory = pool.run(reference_request(recipe, conventions)).trajectory
        return np.concatenate([trajectory.losses, trajectory.eval_losses])

    # It takes one image whose own loss is beyond the floor.
    images = max(recipe.data.batch_size + 1, recipe.data.eval_batch_size or 0)
    images *= recipe.data.sequence_length or 1
    return any(
        losses(*others).max() * images > LOGIT_FLOOR
        and not np.allclose(losses(*others), losses(*sorted([*others, FLOORED_LOGITS])), 1e-12, 0)
        for others in variant_requests(recipe)
    )


def variant_requests(recipe: Recipe, floored: bool = False) -> dict[Conventions, RunRequest]:
    """The combinations that matter to the recipe and that one framework is known to have."""
    known: dict[str, set[str]] = {"": set()}
    for entry in load_divergences(SHIPPED_GOLDENS):
        known.setdefault(entry.framework, set()).add(entry.name)
    return {
        conventions: reference_request(recipe, conventions)
        for conventions in reversed(subsets(relevant_conventions(recipe, floored)))
        if any(names.issuperset(conventions) for names in known.values())
    }


def measure_golden(recipe: Recipe, pool: Pool, precisions: Iterable[str] = ()) -> Golden:
    """With envelopes for float64, float32 and these."""
    _require_clipping_to_matter(recipe, pool)
    variants = variant_requests(recipe)
    dtypes = [x for x in METHODS if x in (*FULL, *precisions)]
    pool.start(*variants.values(), *(x for dtype in dtypes for x in _perturbed(recipe, dtype)))
    variants = variant_requests(recipe, reaches_floor(recipe, pool))
    pool.start(*variants.values())
    trajectories = {conventions: _finite(pool, x) for conventions, x in variants.items()}
    envelopes = {x: measure_envelope(recipe, pool, x, trajectories[()]) for x in dtypes}
    info = pool.run(variants[()]).info
    made_on = {key: info.platform[key] for key in ("system", "cpu", "threads")} | info.versions
    return Golden(info.recipe_digest, info.inputs_digest, made_on, trajectories, envelopes)


def measure_envelope(recipe: Recipe, pool: Pool, dtype: str, plain: Trajectory) -> Envelope:
    pool.start(*(requests := _perturbed(recipe, dtype)))
    return envelope([_finite(pool, x) for x in requests], plain, METHODS[dtype])


def _perturbed(recipe: Recipe, dtype: str) -> list[RunRequest]:
    method = METHODS[dtype]
    return [
        RunRequest(
            REFERENCE, recipe, stored_as(dtype), Variation(noise=sign * method.noise, seed=seed)
        )
        for seed, sign in method.perturbations
    ]


def _finite(pool: Pool, request: RunRequest) -> Trajectory:
    trajectory = pool.run(request).trajectory
    if not all(np.isfinite(array).all() for array in vars(trajectory).values()):
        raise CannotJudge(
            f"no golden was written: {request} is not finite (losses "
            f"{trajectory.losses.tolist()}). Lower the recipe's learning rate."
        )
    return trajectory


def _require_clipping_to_matter(recipe: Recipe, pool: Pool) -> None:
    for key in ("clip_norm", "clip_value"):
        if getattr(recipe.optimizer, key):
            optimizer = msgspec.structs.replace(recipe.optimizer, **{key: None})
            unclipped = msgspec.structs.replace(recipe, optimizer=optimizer)
            requests = [reference_request(x) for x in (recipe, unclipped)]
            pool.start(*requests)
            clipped, free = (pool.run(x).trajectory.parameters for x in requests)
            if np.array_equal(clipped, free):
                raise CannotJudge(
                    f"no golden was written: no gradient of {recipe.name} reaches "
                    f"`optimizer.{key}`, so clipping would go untested. Lower it, or remove it."
                )
