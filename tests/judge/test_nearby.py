"""The rules for arrays on a device, with NumPy in its place."""

import numpy as np
import pytest

from conformance._judge.nearby import GROUP, Gap, folded, plainly_right
from conformance._judge.rounding import quick

random = np.random.default_rng(0)
EXPECTED = random.standard_normal((40, 70))


def spoilt(change, expected=EXPECTED):
    found = expected.copy()
    found[3, 5] += change
    return found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("share", "passes"), [(0.9, True), (1.1, False)])
def test_a_few_roundings_are_what_the_host_allows(dtype, share, passes):
    found = spoilt(share * quick(EXPECTED, dtype)[3, 5])
    assert Gap(np, found, EXPECTED, dtype).is_plainly_right() == passes
    assert passes or plainly_right(np, found, EXPECTED, dtype) is None


@pytest.mark.parametrize("mask", [-1e4, -3e38, -np.inf])
def test_a_mask_widens_no_other_tolerance(mask):
    expected = np.where(np.arange(70) > 30, mask, EXPECTED)
    with np.errstate(all="ignore"):
        assert Gap(np, expected, expected, "float32").is_plainly_right()
        assert plainly_right(np, spoilt(0.01, expected), expected, "float32") is None
        gap = Gap(np, spoilt(0.01, expected), expected, "float32")
    assert not gap.is_plainly_right()
    assert not gap.is_tolerated(1.0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_tolerance_passes_a_value_that_is_not_finite(value):
    assert plainly_right(np, spoilt(value), EXPECTED, "float32") is None
    assert not Gap(np, spoilt(value), EXPECTED, "float32").is_tolerated(np.inf)


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 0.001), ("bfloat16", 0.1)])
def test_a_wide_tolerance_passes_no_error_above_the_cap(dtype, limit):
    assert Gap(np, EXPECTED * (1 + limit / 2), EXPECTED, dtype).is_tolerated(9.0)
    assert not Gap(np, EXPECTED * (1 + limit * 2), EXPECTED, dtype).is_tolerated(9.0)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_checksum_commutes_with_a_product_and_has_every_element(axis):
    weights, other = random.uniform(0.5, 1.5, GROUP), random.standard_normal((50, 50))
    x = EXPECTED if axis == 0 else EXPECTED.T
    product = (
        (lambda x: x @ np.resize(other, (70, 9)))
        if axis == 0
        else np.resize(other, (9, 70)).__matmul__
    )
    assert np.allclose(folded(np, product(x), axis, weights), product(folded(np, x, axis, weights)))
    assert (abs(folded(np, np.eye(70), axis, weights)).sum(axis) >= 0.5).all()
