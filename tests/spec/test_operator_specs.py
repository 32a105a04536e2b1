"""The reference's side of the operator tests, without any framework."""

from random import Random

import numpy as np
import pytest

from conformance._core.expectation import Expectation, compare
from conformance._search.example import Example
from conformance._spec.operator_spec import VALUES, Case, Draw, representable
from conformance._spec.operators import all_operators
from conformance._spec.rounded import Rounded, products

OPERATORS = all_operators()
# Dropout's mask is the target's choice, so it has no one derivative.
WITH_GRADIENTS = [
    k
    for k, x in OPERATORS.items()
    if x.differentiable and not k.startswith(("subgraph", "dropout"))
]
CONTIGUOUS = {"strides": "contiguous", "strided": "all"}


def cases(name, count, **fixed):
    operator, random = OPERATORS[name], Random(name)
    choices = {**operator.options, **{k: x[:5] for k, x in operator.sizes.items()}}
    while count:
        case = Case({k: random.choice(x) for k, x in choices.items()}, values="normal", seed=count)
        case.update({k: x for k, x in fixed.items() if k in case})
        if operator.allows(case):
            count -= 1
            yield case


def example(name, **changes):
    return Example(OPERATORS[name], OPERATORS[name].simplest.but(**changes))


def right_answers(expected):
    return {key: x.value for key, x in expected.items() if " " not in key}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_gradients_match_finite_differences(name):
    random, step, checked = np.random.RandomState(0), 1e-7, 0
    for case in cases(name, 40, dtype="float64", gradients="all", padding_index=-1, **CONTIGUOUS):
        base = Example(OPERATORS[name], case)
        expected = base.expected()
        # The deviation of one element has no derivative.
        smooth = name != "reduction" or case.function != "std" or expected["y"].value.all()
        for source in base.gradients if smooth and np.isfinite(expected["y"].value).all() else ():
            direction, ends = random.standard_normal(base.inputs[source].shape), []
            for sign in (1, -1):
                moved = Example(base.operator, case)
                moved.inputs[source] += sign * step * direction
                ends.append((moved.expected()["y"].value * base.inputs["dy"]).sum())
            slope = (expected[f"d{source}"].value * direction).sum()
            assert (ends[0] - ends[1]) / (2 * step) == pytest.approx(slope, 1e-4, 1e-4), case
            checked += 1
    assert checked >= 20


@pytest.mark.parametrize("name", sorted(set(OPERATORS) - {"initialiser"}))
@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-8), ("float32", 1e-3)])
def test_a_small_error_in_any_result_is_noticed(name, dtype, error):
    noticed = []
    # Accuracy and learning rates are float32 numbers whatever the dtype.
    error = 1e-3 if name in ("accuracy", "schedule") else error
    # At a late position, rounding the angle to float32 is no small error.
    for case in cases(name, 20, dtype=dtype, offset=0):
        expected = Example(OPERATORS[name], case).expected()
        right = right_answers(expected)
        expected = {key: expected[key] for key in right}
        assert compare(expected, right) == {}
        for key, value in right.items():
            if np.abs(value).max() > 1e-2:
                noticed.append(key in compare(expected, right | {key: value * (1 + error)}))
    assert np.mean(noticed) > 0.9


@pytest.mark.parametrize("kind", list(VALUES)[:8])
def test_bounds_hold_a_plain_float32_evaluation(kind):
    def equations(x, w, multiply, exp):
        centred = x - x.mean(0)
        z = centred / ((centred**2).mean(0) + 2.0**-16) ** 0.5
        return z, multiply(z, w), (exp(z) / exp(z).sum(0)).sum()

    draw = Draw("float32", kind, 0)
    x, w = draw.values(300, 17), draw.plain(17, 5)
    found = equations(x.astype("f4"), w.astype("f4"), np.matmul, np.exp)
    with np.errstate(all="ignore"):
        exact = (Rounded.of(each, "float32") for each in (x, w))
        bounded = equations(*exact, lambda a, b: products(np.matmul, a, b, 17), Rounded.exp)
    for plain, rounded in zip(found, bounded, strict=True):
        assert (np.abs(plain - rounded.value) <= rounded.error).all()


def test_bfloat16_values_are_rounded_to_the_nearest_of_8_bits():
    assert representable([1 + 2**-8, 1 + 3 * 2**-8, -0.3], "bfloat16").tolist() == [
        1.0,
        1 + 2**-6,
        -0.30078125,
    ]


@pytest.mark.parametrize(
    ("shares", "index", "wrong"),
    [
        ([1, 0, 0, 0], 0, set()),
        ([0, 0, 0, 1], 3, set()),
        ([0.25] * 4, 2, set()),
        ([1, 1, 1, 1], 0, {"dx"}),
        ([0, 0, 0, 0], 0, {"dx"}),
        ([2, -1, 0, 0], 0, {"dx"}),
        ([1, 0, 0, 0], 4, {"indices"}),
    ],
)
def test_any_tied_maximum_may_take_the_gradient_but_only_once(shares, index, wrong):
    tied = example("max_pool", kernel=(2, 2), height=2, width=2, indices=True, values="constant")
    found = {
        "y": tied.inputs["x"][..., :1, :1],
        "dx": tied.inputs["dy"] * np.reshape(shares, (1, 1, 2, 2)),
        "indices": np.full((1, 1, 1, 1), index),
    }
    assert set(compare(tied.expected(), found)) == wrong


def test_any_order_of_tied_logits_is_right():
    tied = example("accuracy", classes=4, values="constant").expected()
    assert compare(tied, {"y": 0.0}) == compare(tied, {"y": 1.0}) == {}
    assert compare(example("accuracy").expected(), {"y": 0.0})


@pytest.mark.parametrize(
    ("spoil", "wrong"),
    [
        (lambda x: x, set()),
        (lambda x: x * 1.03, {"weight"}),
        (lambda x: x + 0.2 * x.std(), {"weight"}),
        (lambda x: np.clip(x, -2 * x.std(), 2 * x.std()), {"weight"}),
    ],
)
def test_an_initialiser_is_held_to_its_distribution(spoil, wrong):
    expected = example("initialiser", distribution="kaiming_normal", layer="conv").expected()
    first, second = np.random.RandomState(0).standard_normal((2, 256, 64, 3, 3)) * (2 / 576) ** 0.5
    same, other = np.stack([first, first]), np.stack([first, second])
    found = {"weight": spoil(first), "same_seed": same, "eager": same, "other_seed": other}
    assert set(compare(expected, found)) == wrong
    swapped = found | {"same_seed": other, "eager": other, "other_seed": same}
    assert set(compare(expected, swapped)) == wrong | {"same_seed", "eager", "other_seed"}


@pytest.mark.parametrize(
    ("value", "allowed", "found", "text"),
    [
        (1.0, 0.1, [1.05], ""),
        (1.0, 0.1, [1.5], "y[0] is 1.5, but should be 1 within 1.0e-01"),
        (1.0, 0.1, [np.nan], "y[0] is nan, but should be 1 within 1.0e-01"),
        (1.0, 0.1, [[1.0]], "y has the shape (1, 1), but should have (1,)"),
        (1.0, np.inf, [np.nan], ""),
        (np.nan, 0.0, [np.nan], ""),
        (np.nan, 1.0, [0.0], "y[0] is 0, but should be nan"),
        (np.inf, 1.0, [np.nan], ""),
        (np.inf, 0.0, [np.nan], "y[0] is nan, but should be inf"),
    ],
)
def test_comparing(value, allowed, found, text):
    expected = {"y": Expectation(np.array([value]), np.array(allowed))}
    with np.errstate(invalid="ignore"):
        assert compare(expected, {"y": found}).get("y", "") == text
    assert compare(expected, {}) == {"y": "y is missing"}
