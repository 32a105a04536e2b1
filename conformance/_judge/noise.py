"""How a whole run's tolerance is measured: the noise that the trusted side gets, and the margin."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_WIDEST = 1e6


_SIX_SEEDS = tuple((seed, 1) for seed in range(6))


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
    "float32": Method(2.0**-17, 6, _SIX_SEEDS),
    # The most that one rounding moves a value. TF32 may cut its digits off, and float16 underflows.
    "tf32": Method(2.0**-10, 6, _SIX_SEEDS),
    "float16": Method(2.0**-10, 6, _SIX_SEEDS),
    "bfloat16": Method(2.0**-8, 6, _SIX_SEEDS),
}


def running_bounds(errors: list[NDArray[np.float64]], noise: float, margin: float) -> list[float]:
    """The worst of any run's errors [step, tensor] up to each step, times the margin."""
    # A few scalars can all be small by chance; none is taken as smaller than the noise.
    worst = np.maximum.accumulate(np.max(errors, axis=(0, 2), initial=noise))
    return [float(f"{min(margin * x, _WIDEST):.1e}") for x in worst]
