"""Known departures from the specification that the reference can follow exactly."""

from collections.abc import Iterable
from itertools import combinations

BIASED_RUNNING_VARIANCE = "biased_running_variance"
"""Batch norm's running variance takes the batch variance over n, not over n - 1."""

FLOAT32_POOL_GRADIENT = "float32_pool_gradient"
"""The average pool's gradient is scaled by 1 / area rounded to float32."""

CONVENTIONS = (BIASED_RUNNING_VARIANCE, FLOAT32_POOL_GRADIENT)

Conventions = tuple[str, ...]


def effective(conventions: Iterable[str], image_size: int) -> Conventions:
    """Those that change any number at this image size, sorted."""
    pooled = -(-image_size // 32)
    exact = {FLOAT32_POOL_GRADIENT} if pooled.bit_count() == 1 else set()
    return tuple(sorted(set(conventions) - exact))


def subsets(conventions: Conventions) -> list[Conventions]:
    """All of them first, none of them last."""
    sizes = range(len(conventions), -1, -1)
    return [subset for size in sizes for subset in combinations(conventions, size)]
