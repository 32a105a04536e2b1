"""Small arguments for each reference operator."""

import numpy as np

from conformance._spec.operators.add import Add
from conformance._spec.operators.batch_norm import BatchNorm
from conformance._spec.operators.conv2d import Conv
from conformance._spec.operators.gelu import GELU
from conformance._spec.operators.linear import Linear
from conformance._spec.operators.losses import CrossEntropy
from conformance._spec.operators.pooling import AdaptiveAveragePool, MaxPool
from conformance._spec.operators.relu import ReLU


def draw(*shape, seed=0):
    values = np.random.RandomState([seed, *shape]).standard_normal(shape)
    return values.astype(np.float32).astype(np.float64)


X = draw(3, 4, 7, 6)
AFFINE = (draw(4, seed=1), draw(4, seed=2))
RUNNING = (draw(4, seed=3), np.abs(draw(4, seed=4)))
EPS = float(np.float32(1e-5))

CASES = {
    "conv 1x1": (Conv(1, 0), X, draw(5, 4, 1, 1)),
    "conv 1x1 stride 2": (Conv(2, 0), X, draw(5, 4, 1, 1)),
    "conv 3x3": (Conv(1, 1), X, draw(5, 4, 3, 3)),
    "conv 3x3 stride 2": (Conv(2, 1), X, draw(5, 4, 3, 3)),
    "conv 7x7 stride 2": (Conv(2, 3), X, draw(2, 4, 7, 7)),
    "batch norm": (BatchNorm(EPS, 0.125), X, *AFFINE),
    "frozen batch norm": (BatchNorm(EPS, training=False), X, *AFFINE, *RUNNING),
    "relu": (ReLU(), X),
    "gelu": (GELU(), X),
    "gelu with tanh": (GELU("tanh"), X),
    "add": (Add(), X, draw(*X.shape, seed=1)),
    "max pool": (MaxPool(3, 2, 1), X),
    "average pool": (AdaptiveAveragePool(), X),
    "linear": (Linear(flatten=True), draw(3, 4, 1, 1), draw(6, 4), draw(6)),
    "cross entropy": (CrossEntropy(), draw(3, 6), np.array([5, 0, 2])),
}
