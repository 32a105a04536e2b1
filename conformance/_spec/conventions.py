"""Known departures from the specification that the reference can follow exactly."""

from itertools import combinations

from conformance._core.contract import Setup

BIASED_RUNNING_VARIANCE = "biased_running_variance"
"""Batch norm's running variance takes the batch variance over n, not over n - 1."""

ONE_PASS_VARIANCE = "one_pass_variance"
"""The variance is mean(x^2) - mean(x)^2, and only as exact as that difference."""

FLOAT32_POOL_GRADIENT = "float32_pool_gradient"
"""The average pool's gradient is scaled by 1 / area rounded to float32."""

FLOORED_LOGITS = "floored_logits"
"""A logit counts as no more than `LOGIT_FLOOR` below the largest."""
LOGIT_FLOOR = 64

COARSE_LOGARITHM = "coarse_logarithm"
"""Log-softmax's logarithm is only good to `LOGARITHM_ERROR`. That is a bound, not an equation."""
LOGARITHM_ERROR = 2.0**-17

FLOAT32_GELU_CUBIC = "float32_gelu_cubic"
"""GELU with tanh has its 0.044715 in float32."""

FLOAT32_GELU_GRADIENT = "float32_gelu_gradient"
"""GELU's gradient has all its constants in float32."""

ONE_RUNNING_NORM = "one_running_norm"
"""Clipping adds the squares of all gradients in one running sum. That is a bound, too."""
MOST_NORM_ERROR = 2.0**-12
"""What that may explain, so that the update is still judged sharply."""

DAMPED_FIRST_STEP = "damped_first_step"
"""SGD's dampening applies to the first step too, where torch takes the whole gradient."""

EXACT_CLIP_NORM = "exact_clip_norm"
"""Clipping divides by the gradients' norm itself, where torch adds 1e-6 to it."""

FLOAT32_ADAM_SCALARS = "float32_adam_scalars"
"""Adam's bias corrections, step size and decay factor are worked out in float32."""

OF_UPDATES = (DAMPED_FIRST_STEP, EXACT_CLIP_NORM, FLOAT32_ADAM_SCALARS)
OF_LOSSES = (FLOORED_LOGITS, COARSE_LOGARITHM)
OF_GELU = (FLOAT32_GELU_CUBIC, FLOAT32_GELU_GRADIENT)
CONVENTIONS = (
    *(BIASED_RUNNING_VARIANCE, FLOAT32_POOL_GRADIENT, ONE_RUNNING_NORM),
    *(*OF_GELU, *OF_LOSSES, *OF_UPDATES),
)

Conventions = tuple[str, ...]


def of_update(setup: Setup) -> Conventions:
    """Those of the optimizer that change any number under this setup."""
    matters = (setup.dampening > 0, setup.clip_norm is not None, setup.optimizer != "sgd")
    return tuple(name for name, does in zip(OF_UPDATES, matters, strict=True) if does)


def subsets(conventions: Conventions) -> list[Conventions]:
    """All of them first, none of them last."""
    sizes = range(len(conventions), -1, -1)
    return [subset for size in sizes for subset in combinations(conventions, size)]
