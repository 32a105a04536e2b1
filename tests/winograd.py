"""Winograd's F(4x4, 3x3) in NumPy, to stand for cuDNN's. It shares no code with the bounds."""

import dataclasses

import numpy as np

from conformance._spec.operators.conv2d import Conv
from conformance._spec.precision import DROPPED_BITS, shorten
from conformance._spec.reference import trainer as reference

USUAL, HALVES = (0, 1, -1, 2, -2), (0, 1, -1, 0.5, -0.5)
DIRECT = Conv


def matrices(points):
    """Toom-Cook's, with infinity as the sixth point."""

    def powers(count):
        return np.vstack([np.vander(np.array(points, float), count, True), np.eye(count)[-1]])

    scales = np.array([np.prod([p - q for q in points if q != p]) for p in points] + [1])[:, None]
    own = powers(4), powers(3) / scales, np.linalg.inv(powers(6)).T * scales
    return [np.float32(x.round(12)) for x in own]


def tiles(x, padding, size):
    """[tile rows, tile columns, N, C, size, size]"""
    rows, columns = (range(0, length + 2 * padding - size + 4, 4) for length in x.shape[2:])
    x = np.pad(x, [(0, 0), (0, 0), (padding, 8), (padding, 8)])
    return np.array([[x[..., i : i + size, j : j + size] for j in columns] for i in rows])


def both_sides(matrix, x):
    flat = x.reshape(-1, x.shape[-1] ** 2) @ np.kron(matrix, matrix).T
    return flat.reshape(*x.shape[:-2], len(matrix), len(matrix))


def convolution(precision="", nearest=True, points=USUAL):
    """A class like the reference's. Without `points` it is direct, with the same short operands."""
    a, g, b = matrices(points or USUAL)

    def short(x):
        if precision == "float16":
            return np.float32(np.float16(x))
        return np.float32(shorten(x, DROPPED_BITS[precision], nearest)) if precision else x

    def stored(x):
        return short(x) if precision.endswith("16") else x

    def transformed(matrix, x):
        """[6, 6, tiles or filters, channels]"""
        x = short(both_sides(matrix, stored(x)))
        return np.ascontiguousarray(x.reshape(-1, *x.shape[-3:]).transpose(2, 3, 0, 1))

    def back(matrix, products):
        return stored(both_sides(matrix.T, stored(products).transpose(2, 3, 0, 1)))

    def slide(x, weight, padding):
        windows = tiles(x, padding, 6)
        y = back(a, transformed(b, windows) @ transformed(g, weight).swapaxes(2, 3))
        y = y.reshape(*windows.shape[:3], -1, 4, 4).transpose(2, 3, 0, 4, 1, 5)
        y = y.reshape(len(x), len(weight), 4 * len(windows), -1)
        return y[..., : x.shape[2] + 2 * padding - 2, : x.shape[3] + 2 * padding - 2]

    @dataclasses.dataclass(frozen=True)
    class Simulated(DIRECT):
        def fits(self, weight):
            return points and self.stride == 1 and weight.shape[2:] == (3, 3)

        def forward(self, x, weight):
            if self.fits(weight):
                return slide(x, weight, self.padding)
            return stored(super().forward(short(x), short(weight)))

        def backward(self, dy, x, weight):
            if not self.fits(weight):
                return tuple(map(stored, super().backward(short(dy), short(x), short(weight))))
            dx = slide(dy, weight[..., ::-1, ::-1].swapaxes(0, 1), 2 - self.padding)
            left, right = transformed(a, tiles(dy, 0, 4)), transformed(b, tiles(x, self.padding, 6))
            return dx, back(g, left.swapaxes(2, 3) @ right)

    return Simulated


def trainer_with(conv, setup):
    """The reference in float32, with these convolutions."""

    def choose(node):
        own = node.operator
        return conv(own.stride, own.padding) if isinstance(own, DIRECT) else own

    trainer = reference.build(setup)
    trainer._training = trainer._training.with_operators(choose)
    trainer._inference = trainer._inference.with_operators(choose)
    return trainer
