"""Small arguments for each reference operator."""

import numpy as np


def draw(*shape, seed=0):
    values = np.random.RandomState([seed, *shape]).standard_normal(shape)
    return values.astype(np.float32).astype(np.float64)


X = draw(3, 4, 7, 6)
AFFINE = (draw(4, seed=1), draw(4, seed=2))
RUNNING = (draw(4, seed=3), np.abs(draw(4, seed=4)))
EPS = float(np.float32(1e-5))

CASES = {
    "conv 1x1": (ops.Conv(1, 0), X, draw(5, 4, 1, 1)),
    "conv 1x1 stride 2": (ops.Conv(2, 0), X, draw(5, 4, 1, 1)),
    "conv 3x3": (ops.Conv(1, 1), X, draw(5, 4, 3, 3)),
    "conv 3x3 stride 2": (ops.Conv(2, 1), X, draw(5, 4, 3, 3)),
    "conv 7x7 stride 2": (ops.Conv(2, 3), X, draw(2, 4, 7, 7)),
    "batch norm": (ops.BatchNorm(EPS, 0.125), X, *AFFINE),
    "frozen batch norm": (ops.FrozenBatchNorm(EPS), X, *AFFINE, *RUNNING),
    "relu": (ops.ReLU(), X),
    "add": (ops.Add(), X, draw(*X.shape, seed=1)),
    "max pool": (ops.MaxPool(3, 2, 1), X),
    "average pool": (ops.GlobalAveragePool(), X),
    "linear": (ops.Linear(), draw(3, 4, 1, 1), draw(6, 4), draw(6)),
    "cross entropy": (ops.CrossEntropy(), draw(3, 6), np.array([5, 0, 2])),
}
