"""The judge by itself, with evidence made in NumPy."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from conformance._judge.derivative import Differences
from conformance._judge.idioms import Idiom, idiom_of
from conformance._judge.judge import Judge
from conformance._judge.rounding import is_plainly_right, quick
from conformance._judge.ruling import Opinion, Outcome, Tolerance, rule, rule_within
from conformance._spec.call import Call, TensorCheck
from conformance._spec.operators import equations_of

RANDOM = np.random.default_rng(0)
X, DY = RANDOM.standard_normal((2, 200, 32))
STABLE = Opinion(error=1e-7)


@dataclass
class Given:
    wide: float = 0.0
    second: Opinion | None = STABLE
    others: tuple = ()

    def tolerances(self):
        return [Tolerance("narrow", 1e-9), Tolerance("wide", self.wide)]

    def alternatives(self):
        return self.others

    def opinion(self):
        return self.second


def ruled(found, evidence, expected=X, dtype="float32"):
    check = TensorCheck("forward", "", "output", found, expected, quick(expected, dtype))
    with np.errstate(all="ignore"):
        return rule(check, dtype, evidence)


def with_row(factor, x=X):
    return x * np.where(np.arange(len(x)) == 7, factor, 1)[:, None]


def test_a_few_roundings_need_no_evidence():
    ruling = ruled(X.astype(np.float32), evidence=None)
    assert (ruling.outcome, ruling.resolution < 1e-5) == (Outcome.RIGHT, True)


def test_a_result_beyond_every_tolerance_is_wrong_however_small_its_error():
    ruling = ruled(X * (1 + 1e-4), Given(wide=1e-5))
    assert ruling.outcome is Outcome.WRONG
    assert ruling.error == pytest.approx(1e-4)


def test_a_wide_tolerance_admits_a_small_error_and_is_named():
    ruling = ruled(X * (1 + 1e-4), Given(wide=1.0))
    assert (ruling.outcome, ruling.source, ruling.resolution) == (Outcome.RIGHT, "wide", 1e-3)


@pytest.mark.parametrize("wide", [1.0, np.inf])
@pytest.mark.parametrize(
    "found", [X * 1.002, with_row(1.003), with_row(0.9)], ids=["all", "row", "10%"]
)
def test_no_tolerance_admits_a_large_error_that_a_stable_evaluation_avoids(found, wide):
    ruling = ruled(found, Given(wide))
    assert ruling.outcome is Outcome.UNSTABLE
    assert ruling.check.excess() > 1


@pytest.mark.parametrize(
    ("opinion", "outcome"),
    [
        (Opinion(error=1e-2), Outcome.ILL_CONDITIONED),
        (Opinion(error=1e-2, of_terms=1e-2), Outcome.CANCELS),
        (Opinion(error=1e-2, of_terms=1e-7), Outcome.ILL_CONDITIONED),
        (Opinion(error=1e-4, of_terms=1e-4), Outcome.UNSTABLE),
        (Opinion(error=1e-4, terms=10**6, of_terms=1e-4), Outcome.CANCELS),
        (None, Outcome.UNDECIDED),
    ],
)
def test_the_second_opinion_decides(opinion, outcome):
    ruling = ruled(X + 0.01 * DY, Given(1.0, opinion))
    assert (ruling.outcome, ruling.outcome.passes) == (outcome, outcome is Outcome.CANCELS)


@pytest.mark.parametrize(("factor", "passes"), [(1.05, True), (1.15, False)])
def test_the_limit_in_16_bits_is_a_tenth(factor, passes):
    assert ruled(X * factor, Given(9.0), dtype="bfloat16").outcome.passes == passes


def test_a_nan_never_passes_under_an_infinite_tolerance():
    assert ruled(with_row(np.nan), Given(np.inf)).outcome is Outcome.WRONG


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38])
def test_a_mask_widens_nothing_beside_it(mask):
    expected = X + np.where(np.arange(32) < 30, mask, 0)
    found = expected * np.where(np.arange(32) < 30, 1, 1.003)
    assert not is_plainly_right(found, expected, "float32")
    assert ruled(found, Given(np.inf), expected).outcome.fails


def test_an_element_may_take_the_other_side_of_a_jump_but_no_value_between():
    expected = np.round(X)
    other = expected + (np.arange(32) == 3)
    assert ruled(other, Given(9.0, others=(other,)), expected).outcome is Outcome.RIGHT
    between = (other + expected) / 2
    assert ruled(between, Given(9.0, others=(other,)), expected).outcome.fails


@pytest.mark.parametrize("seed", range(20))
def test_what_is_plainly_right_is_within_a_few_roundings(seed):
    random = np.random.default_rng(seed)
    expected = random.standard_normal(50) * 10.0 ** random.integers(-9, 6, 50)
    for size in 10.0 ** np.arange(-12, 2):
        found = expected + size * random.standard_normal(50)
        within = (np.abs(found - expected) <= quick(expected, "float32")).all()
        assert within or not is_plainly_right(found, expected, "float32")


def by_rows(x):
    scale = np.abs(x).max(-1, keepdims=True) / 7
    return np.round(x / scale) * scale


def clamp(x):
    return np.clip(x, -1, 1)


def dropped(x):
    return x * (DY > 0)


@pytest.mark.parametrize(
    ("forward", "dx", "idiom"),
    [
        (np.round, DY, Idiom.STRAIGHT_THROUGH),
        (np.sign, DY * (np.abs(X) < 1), Idiom.STRAIGHT_THROUGH),
        (by_rows, DY, Idiom.STRAIGHT_THROUGH),
        (clamp, DY, Idiom.STRAIGHT_THROUGH),
        (np.float16, DY, Idiom.STRAIGHT_THROUGH),
        (np.copy, -0.3 * DY, Idiom.REVERSAL),
        (np.copy, -0.0 * DY, Idiom.REVERSAL),
        (np.round, 1.01 * DY, None),
        (np.round, -DY, None),
        (clamp, DY * (np.abs(X) > 1), None),
        (np.tanh, DY, None),
        (np.abs, DY, None),
        (dropped, DY, None),
        (lambda x: 2 * np.round(x), DY, None),
        (np.copy, 0.5 * DY, None),
        (np.copy, np.zeros_like(DY), None),
        (np.copy, -DY + 0.01 * X, None),
        (np.copy, DY * (X > 0), None),
        (np.tanh, -DY, None),
    ],
)
def test_only_an_exact_idiom_is_one(forward, dx, idiom):
    assert idiom_of(lambda x: np.float64(forward(x)), X, DY, dx, "float32") is idiom


def test_a_probe_that_fails_gives_no_trial():
    def trial(forward, dx):
        with np.errstate(all="ignore"):
            return Differences(forward, "float64", [X], [DY], 0).trial(dx, 1e-7 * np.abs(dx), [])

    assert trial(lambda x: [np.sin(x[0])], DY * np.cos(X)).agrees
    assert not trial(lambda x: [np.sin(x[0])], 1.001 * DY * np.cos(X)).agrees
    assert trial(lambda x: [np.where(x[0] == X, X, np.nan)], DY) is None


def summed(found_of, x, **more):
    """A row's sum, with a bound so wide that anything passes it."""
    call = Call(equations_of("matmul")(), "forward", {"x": x, "other": np.ones((x.shape[1], 1))})
    expected, more = call(), {"is_whole_call": True} | more
    bound = 0.5 * np.abs(expected)
    return TensorCheck(
        "forward", "sum", "output", found_of(expected), expected, bound, call, **more
    )


def test_a_stated_bound_gives_the_resolution_and_the_error_is_measured():
    check = TensorCheck("forward", "", "output", X * (1 + 1e-6), X, 1e-5 * np.abs(X))
    ruling = rule_within(check, "float32", "its bound")
    assert (ruling.outcome, ruling.source) == (Outcome.RIGHT, "its bound")
    assert (ruling.error, ruling.resolution) == pytest.approx((1e-6, 1.1e-5), rel=1e-3)


def test_one_exact_element_does_not_make_a_tensor_with_a_large_error_sharp():
    allowed = np.where(np.arange(len(X)) == 0, 1e-9, 1.0)[:, None] * np.abs(X)
    check = TensorCheck("forward", "", "output", with_row(1.5), X, allowed)
    ruling = rule_within(check, "float32", "its bound")
    assert (ruling.outcome, ruling.resolution) == (Outcome.UNDECIDED, np.inf)


def test_the_suites_judge_fails_a_large_error_within_a_wide_bound():
    judge = Judge()
    judge.enter(0, [summed(lambda y: y * (1 + 0.01 * np.sign(X[:, :1])), np.abs(X))])
    assert "a stable evaluation in float32 is" in judge.findings[0].cause


def test_a_tensor_that_was_imprecise_at_one_step_stays_loose():
    judge = Judge()
    wrong = summed(lambda y: 1.01 * y, np.abs(X), is_whole_call=False)
    right = replace(wrong, found=wrong.expected, allowed=1e-6)
    judge.enter(0, [wrong, right])
    assert (judge.findings, judge.resolutions) == ([], {"forward": {"sum": np.inf}})


def test_open_choices_and_terms_excuse_only_what_they_cover():
    def outcome(found, **more):
        check = TensorCheck("backward", "", "gradient", found, X, 1e3, **more)
        return rule_within(check, "float32", "wide").outcome

    row = np.broadcast_to((np.arange(len(X)) == 7)[:, None], X.shape)
    assert outcome(with_row(0), open_choices=row) is Outcome.RIGHT
    assert outcome(with_row(0) * 1.01, open_choices=row) is Outcome.UNDECIDED
    assert outcome(X * 1.01, terms=100) is Outcome.CANCELS
    assert outcome(X * 1.2, terms=100) is Outcome.UNDECIDED
