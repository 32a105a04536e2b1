"""y = max(x, 0), and NaN stays NaN. At zero, any share of the gradient is right."""

import numpy as np

from conformance._spec.rounded import Rounded
from conformance._spec.search_space import (
    BOOLEAN,
    DTYPES,
    IMAGE,
    LAYOUTS,
    Case,
    Results,
    SearchSpace,
)


def relu_gradient(x: Rounded, dy: Rounded) -> Rounded:
    kink = dy.only(x.value == 0) / 2
    return (dy.only(x.value > 0) + kink).widened(np.abs(kink.value)).undefined(np.isnan(x.value))


def _expect(case: Case, x: Rounded, dy: Rounded) -> Results:
    return {"y": Rounded(np.maximum(x.value, 0), 0, x.precision), "dx": relu_gradient(x, dy)}


RELU = SearchSpace(
    name="relu",
    options={"dtype": DTYPES, "layout": LAYOUTS, "in_place": BOOLEAN, "gradients": ("all", "none")},
    sizes=IMAGE,
    inputs=lambda case, draw: {"x": draw.values(*case.image), "dy": draw.plain(*case.image)},
    expect=_expect,
    exact_infinities=True,
)
