"""Making a golden: the reference's run, its variants, and the noise that sets its bounds."""

from dataclasses import dataclass

import numpy as np

from conformance._errors import CannotJudge
from conformance._goldens.golden import Envelope, Golden
from conformance._judge.distance import QUANTITIES, relative_errors
from conformance._recipes import Recipe
from conformance._reference.conventions import CONVENTIONS, Conventions, effective, subsets
from conformance._runs.run import Trajectory
from conformance._targets import REFERENCE
from conformance._workers.pool import Pool, Request, Variation

_WIDEST = 1e6


@dataclass(frozen=True)
class Method:
    noise: float
    margin: float
    perturbations: tuple[tuple[int, int], ...]
    """Each run's seed and sign."""


METHODS = {
    # Mirrored pairs: a ReLU that lies within the noise flips in one run of the two for certain.
    "float64": Method(2.0**-43, 16, ((0, 1), (0, -1), (1, 1), (1, -1))),
    # Enough noise to flip many ReLUs in every run, so that no run is a lucky one.
    "float32": Method(2.0**-17, 6, tuple((seed, 1) for seed in range(6))),
}


def reference_request(recipe: Recipe, conventions: Conventions = ()) -> Request:
    return Request(REFERENCE, recipe, "float64", Variation(conventions))


def variant_requests(recipe: Recipe) -> dict[Conventions, Request]:
    variants = reversed(subsets(effective(CONVENTIONS, recipe.data.image_size)))
    return {conventions: reference_request(recipe, conventions) for conventions in variants}


def measure_golden(recipe: Recipe, pool: Pool) -> Golden:
    variants = variant_requests(recipe)
    perturbed = {
        dtype: [
            Request(REFERENCE, recipe, dtype, Variation(noise=sign * method.noise, seed=seed))
            for seed, sign in method.perturbations
        ]
        for dtype, method in METHODS.items()
    }
    pool.start(*variants.values(), *perturbed["float64"], *perturbed["float32"])

    def finite(request: Request) -> Trajectory:
        trajectory = pool.run(request).trajectory
        if not all(np.isfinite(array).all() for array in vars(trajectory).values()):
            raise CannotJudge(
                f"no golden was written: {request} is not finite (losses "
                f"{trajectory.losses.tolist()}). Lower the recipe's learning rate."
            )
        return trajectory

    trajectories = {conventions: finite(request) for conventions, request in variants.items()}
    envelopes = {
        dtype: envelope([finite(x) for x in requests], trajectories[()], METHODS[dtype])
        for dtype, requests in perturbed.items()
    }
    info = pool.run(variants[()]).info
    made_on = {key: info.platform[key] for key in ("system", "cpu", "threads")} | info.versions
    return Golden(info.recipe_digest, info.inputs_digest, made_on, trajectories, envelopes)


def envelope(perturbed: list[Trajectory], plain: Trajectory, method: Method) -> Envelope:
    """The worst error of any run and tensor up to each step, times the margin."""
    errors = [relative_errors(trajectory, plain) for trajectory in perturbed]
    bounds = {}
    for quantity in QUANTITIES:
        worst = np.max([error[quantity] for error in errors], axis=(0, 2))
        # A few scalars can all be small by chance; none is taken as smaller than the noise.
        worst = np.maximum.accumulate(np.maximum(worst, method.noise))
        bounds[quantity] = [float(f"{min(method.margin * x, _WIDEST):.1e}") for x in worst]
    return Envelope(method.noise, len(perturbed), method.margin, bounds)
