"""Why a loss differs from its pair's: its reduction, ignored labels, shift or smoothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import numpy as np

from conformance._core.contract import IGNORED, Array, Arrays
from conformance._spec.call import TensorCheck
from conformance._spec.causes.fit import number
from conformance._spec.operators.softmax import LogSoftmax

_IGNORABLE = (IGNORED, -1, 0, 1, 255)
_AS_ZERO = -(2**31)
_SMOOTHINGS = (0.0, 0.05, 0.1, 0.2)
_MEAN = "a mean over the labels that count"
_REDUCTIONS = (
    _MEAN,
    "a sum",
    "a mean that counts the ignored labels too",
    "a mean of means, one for each row",
    "a sum divided by the batch size",
)
_CLOSELY = 1 / 8
"""One number fits a wrong guess by chance, unless it must come this far inside its tolerance."""


@dataclass(frozen=True)
class _CrossEntropy:
    shift: int
    ignored: int
    reduction: str
    smoothing: float

    def __call__(self, log_p: Array, labels: Array) -> float:
        log_p, labels = (
            log_p.reshape(len(labels), -1, log_p.shape[-1]),
            labels.reshape(len(labels), -1),
        )
        log_p, labels = log_p[:, : labels.shape[1] - self.shift], labels[:, self.shift :]
        labels = np.maximum(labels, 0) if self.ignored == _AS_ZERO else labels
        counts = (labels != self.ignored) & (labels >= 0) & (labels < log_p.shape[-1])
        picked = np.take_along_axis(log_p, (labels * counts)[..., None], -1)[..., 0]
        each = -counts.astype(float) * (picked + self.smoothing * (log_p.mean(-1) - picked))
        of_rows = (each.sum(1) / counts.sum(1)).mean()
        total = each.sum()
        values = (total / counts.sum(), total, total / each.size, of_rows, total / len(each))
        return float(values[_REDUCTIONS.index(self.reduction)])

    def variants(self) -> Iterator[tuple[str, "_CrossEntropy"]]:
        for x in _REDUCTIONS:
            yield f"it is {x}; its pair's is {self.reduction}", replace(self, reduction=x)
        for index in _IGNORABLE:
            text = f"it ignores the label {index}; its pair ignores {self.ignored}"
            yield text, replace(self, ignored=index)
        yield "ignored labels are counted as class 0", replace(self, ignored=_AS_ZERO)
        for shift in range(3):
            text = f"it shifts the labels by {shift}; its pair shifts them by {self.shift}"
            yield text, replace(self, shift=shift)
        for share in _SMOOTHINGS:
            text = f"its label smoothing is {share:g}; its pair's is {self.smoothing:g}"
            yield text, replace(self, smoothing=share)


def loss_cause(check: TensorCheck, outputs: Sequence[Array], batch: Arrays) -> str:
    """`outputs` are those that the trusted loss may have taken."""
    found, expected = float(check.found.sum()), float(check.expected.sum())
    allowed = _CLOSELY * float(np.max(check.allowed))
    with np.errstate(all="ignore"):
        for log_p, labels in _predictions(outputs, batch):
            usual = product((0, 1), _IGNORABLE, _REDUCTIONS[:2], (0.0, 0.1))
            fitting = (_CrossEntropy(*x) for x in usual)
            for trusted in (x for x in fitting if abs(x(log_p, labels) - expected) <= allowed):
                size = abs(found) or abs(expected) or 1
                gaps = {k: abs(x(log_p, labels) - found) / size for k, x in trusted.variants()}
                close = {k: x for k, x in gaps.items() if x * abs(expected) <= allowed}
                return min(close, key=close.__getitem__) if close else ""
    return _of_ratio(found, expected, allowed, [x.shape for x in outputs])


def _predictions(outputs: Sequence[Array], batch: Arrays) -> Iterator[tuple[Any, Array]]:
    labelled = [x for x in batch.values() if x.dtype.kind == "i" and x.ndim]
    for x, labels in product(outputs, labelled):
        for axis in (-1, 1) if x.ndim > 1 else ():
            logits = np.moveaxis(x, axis, -1)
            if logits.shape[:-1] in (labels.shape, (labels.size,)):
                yield LogSoftmax(-1).forward(logits.astype(np.float64)), labels


def _of_ratio(found: float, expected: float, allowed: float, shapes: list[tuple[int, ...]]) -> str:
    axes = (own for x in shapes for n in range(len(x)) for own in combinations(x, n + 1))
    for count in sorted({math.prod(x) for x in axes} - {0, 1}):
        if abs(found / count - expected) <= allowed:
            return f"it is {count} times its pair's: a sum where that takes a mean"
        if abs(found * count - expected) <= allowed:
            return f"it is its pair's divided by {count}: a mean where that takes a sum"
    ratio = float(number(found / expected, 2)) if expected and math.isfinite(found) else 1
    return f"it is {ratio:g} times its pair's" * (abs(found / (ratio or 1) - expected) <= allowed)
