import numpy as np
import pytest

from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.operators.attention import Attention
from conformance._spec.operators.batch_norm import BatchNorm, per_channel
from conformance._spec.operators.conv2d import Conv
from conformance._spec.operators.pooling import AveragePool
from conformance._spec.optimizers.check import Update, update_check
from conformance._spec.optimizers.equations import SGD
from conformance._spec.precision import PRECISIONS
from operator_cases import AFFINE, CASES, EPS, RUNNING, X, draw

BOUNDS = PRECISIONS["float32"]
KERNEL = CASES["conv 3x3"][2]


def cause(name, found):
    operator, *arguments = CASES[name]
    call = Call(operator, "forward", dict(zip("abcde", arguments, strict=False)))
    allowed = call.bound(BOUNDS) + BOUNDS.tiny
    found = np.asarray(found, np.float32)
    running = {"it.running_mean": RUNNING[0], "it.running_var": RUNNING[1]}
    check = TensorCheck(
        "forward", "it", "output", found, np.asarray(call()), allowed, call, running
    )
    assert check.excess() > 1
    return find_cause([check])[1].text


def right(name):
    operator, *arguments = CASES[name]
    return operator.forward(*arguments)


def half(x):
    return x.astype(np.float16).astype(float)


@pytest.mark.parametrize(
    ("name", "found", "expected"),
    [
        (
            "batch norm",
            BatchNorm(0.0025, 0).forward(X, *AFFINE),
            "eps is 2.5e-3; the recipe says 1e-5",
        ),
        ("batch norm", right("frozen batch norm"), "training uses the running statistics"),
        (
            "batch norm",
            BatchNorm(EPS, 0).forward(X, AFFINE[0], 0 * AFFINE[1]),
            "input c is left out",
        ),
        ("frozen batch norm", right("batch norm"), "eval uses batch statistics"),
        ("conv 3x3", Conv(1, 0).forward(X, KERNEL), "padding is 0; the model says 1"),
        (
            "conv 3x3",
            Conv(1, 1).forward(X, KERNEL.swapaxes(2, 3)),
            "the kernel has height and width swapped",
        ),
        ("conv 3x3", half(right("conv 3x3")), "output rounded to"),
        ("conv 3x3", right("conv 3x3") * -1, "output scaled by -1"),
        ("conv 3x3", right("conv 3x3") + 0.25, "output offset by 0.25"),
        ("conv 3x3", right("conv 3x3") + 0.01 * draw(3, 5, 7, 6), "no known cause fits"),
        ("relu", np.clip(X, 0, 1.5), "output clipped at 1.5"),
        ("gelu", right("gelu with tanh"), "GELU is tanh's approximation"),
        ("gelu with tanh", right("gelu"), "GELU is exact"),
        ("max pool", AveragePool(3, 2, 1).forward(X), "it takes the average"),
        ("add", X + 0.5 * CASES["add"][2], "input b scaled by 0.5"),
        ("average pool", X.max((2, 3), keepdims=True), "it takes the maximum"),
        ("cross entropy", 3 * right("cross entropy"), "the loss is a sum"),
        ("cross entropy", 1.0137 * right("cross entropy"), "no known cause fits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_causes(name, found, expected):
    assert cause(name, found).startswith(expected)


W, G, V = (draw(500, seed=seed) for seed in range(3))


@pytest.mark.parametrize(
    ("velocity", "expected"),
    [
        (0.9 * V + 0.9 * (G + 0.01 * W), "momentum has a dampening of 0.1"),
        (0.9 * V + G + 0.05 * W, "weight decay is 0.05; the recipe says 0.01"),
        (0.9 * V + G + 0.01 * np.sign(W), "weight decay is L1, not L2"),
        (G + 0.01 * W, "the velocity is reset: momentum is lost"),
        (0.9 * V + G / 128 + 0.01 * W, "the optimizer takes the gradient scaled by 7.81"),
        (0.9 * V + G + 0.01 * W * W, "no known cause fits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_optimizer_causes(velocity, expected):
    update = Update(SGD(0.1, 0.9, 0.01))
    check = update_check("w", update, BOUNDS, W, G, V, W - 0.1 * velocity, velocity)
    assert check.excess() > 1
    assert find_cause([check])[1].text.startswith(expected)


@pytest.mark.parametrize("flat", [False, True])
def test_the_bounds_hold_for_the_plainest_float32_sums(flat):
    """One running sum, and a variance in one pass, over a large mean or a flat image."""
    x = (3 + draw(2, 8, 112, 112)).astype(np.float32)
    if flat:
        x[:, :, 20:] = x[:1, :, :1, :1]
    rows = x.swapaxes(0, 1).reshape(8, -1)
    mean, square = (
        np.cumsum(y, axis=1)[:, -1] / np.float32(rows.shape[1]) for y in (rows, rows**2)
    )
    found = (x - per_channel(mean, x)) / per_channel(np.sqrt(square - mean**2 + np.float32(EPS)), x)
    operator, arguments = BatchNorm(EPS, 0.1), (x.astype(float), np.ones(8), np.zeros(8))
    assert (
        np.abs(found - operator.forward(*arguments)) < operator.forward_bound(BOUNDS, *arguments)
    ).all()


def test_rounding_to_float32_is_a_cause_only_of_a_float64_tensor_that_shows_it():
    exact = np.random.RandomState(0).uniform(1, 2, 64)
    narrowed = exact.astype(np.float32).astype(np.float64)
    assert (
        "to float32"
        in find_cause([TensorCheck("forward", "x", "output", narrowed, exact, 1e-12)])[1].text
    )
    barely = exact.astype(np.float32)
    barely[3] += 1.5e-5
    assert (
        "no known cause"
        in find_cause([TensorCheck("forward", "x", "output", barely, exact, 1e-5)])[1].text
    )


def test_causal_attention_with_more_keys_than_queries_gets_its_cause():
    x, key, value = (draw(1, 1, n, 4, seed=seed) for seed, n in enumerate((2, 5, 5)))
    call = Call(Attention(causal=True), "forward", {"x": x, "key": key, "value": value})
    found = Attention().forward(x, key, value, np.tri(2, 5, 3, bool))
    check = TensorCheck("forward", "it", "output", found, call(), 1e-6, call)
    assert "aligned to the last key" in find_cause([check])[1].text
