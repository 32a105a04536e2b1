"""Small random projections that stand in for a tensor.

A tensor, seen as a matrix A, becomes the numbers l_k^T A r_k for fixed random vectors. The map is
linear and keeps lengths on average, so the distance between two sketches estimates the distance
between the tensors. Unlike a mean or a norm, it changes under a permutation or a sign flip.
"""

from functools import cache
from typing import Any

import numpy as np

from conformance._core.contract import Array

WIDTH = 8
_AT_ONCE = 2**16


def sketch(tensor: Array) -> Any:
    matrix = tensor.reshape(len(tensor), -1)
    left = _directions(matrix.shape[0], 0, "float64")
    right = _directions(matrix.shape[1], 1, tensor.dtype.name)
    # BLAS would first copy a large matrix, which takes longer than so thin a product.
    parts = np.array_split(matrix, 1 + matrix.size // _AT_ONCE)
    return np.einsum("rk,rk->k", left, np.concatenate([part @ right for part in parts]))


@cache
def _directions(length: int, side: int, dtype: str) -> Array:
    """Uniform, with variance close to 1, and exact in float32."""
    steps = np.random.RandomState([length, side]).randint(-(2**15), 2**15, (length, WIDTH), "i4")
    return ((steps + 0.5) * (1.75 / 2**15)).astype(dtype)
