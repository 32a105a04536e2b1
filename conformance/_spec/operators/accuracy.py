"""The share of rows whose label is among the k largest logits. Any order of ties is right."""

from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._spec.operator_spec import (
    CHANNELS,
    DTYPES,
    VALUES,
    Case,
    Draw,
    OperatorSpec,
    Results,
)
from conformance._spec.rounded import Rounded


def accuracy_range(logits: Array, labels: Array, k: int) -> tuple[float, float]:
    """The lowest and the highest top-k accuracy that some order of tied logits gives."""
    own = logits[np.arange(len(labels)), labels][:, None]
    surely, possibly = (logits >= own).sum(axis=1) <= k, (logits > own).sum(axis=1) < k
    return float(surely.mean()), float(possibly.mean())


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    x = draw.values(case.batch, case.classes)
    # Labels by rank, so that they fall on both sides of the k-th place.
    ranks = draw.labels(min(2 * case.k, case.classes), case.batch)
    return {"x": x, "labels": (-x).argsort(1)[range(case.batch), ranks]}


def _expect(case: Case, x: Rounded, labels: Any) -> Results:
    low, high = accuracy_range(x.value, labels, case.k)
    return {"y": Rounded.of((low + high) / 2, "float32").widened((high - low) / 2)}


ACCURACY = OperatorSpec(
    name="accuracy",
    options={"dtype": DTYPES, "k": (1, 2, 5)},
    sizes={"batch": (1, 2, 3, 8, 33), "classes": (*CHANNELS, 5, 1000)},
    inputs=_inputs,
    expect=_expect,
    differentiable=(),
    valid=lambda case: case.k <= case.classes,
    kinds=tuple(kind for kind in VALUES if kind != "nan"),
)
