"""`assert_kernel`, in each framework."""

import json
import os
import subprocess

import pytest

import conformance
from benchmarks.audit.kernels import CONTROLS, FAULTS, UNTRIGGERED
from benchmarks.audit.trial import SCRIPTS
from support import in_framework, python_for

SLOW = pytest.mark.slow
WORDS = {
    "torch": ("import torch as framework", "autograd.Function", "tensor", "saved_tensors"),
    "paddle": ("import paddle as framework", "autograd.PyLayer", "to_tensor", "saved_tensor()"),
    "oneflow": (
        "import conformance_oneflow._libraries, oneflow as framework",
        *("autograd.Function", "tensor", "saved_tensors"),
    ),
}
SCRIPT = """
{0}
import json, conformance, numpy as np
make = framework.{2}
def kernel(forward=lambda x, y: y, backward=lambda dx, dw: (dx, dw)):
    class Scaled(framework.{1}):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            a, b = x.detach().numpy(), weight.detach().numpy()
            return make(np.ascontiguousarray(forward(a, np.tanh(a) * b)))
        @staticmethod
        def backward(context, dy):
            x, weight = context.{3}
            return backward(dy * weight * (1 - x.tanh() ** 2), (dy * x.tanh()).sum(0))
    return Scaled.apply
def reference(x, weight):
    return x.float().tanh() * weight
def only_even(x, y):
    assert x.shape[1] % 2 == 0, "an even width"
    return y
def report(kernel, reference=reference, *example):
    normal = np.random.default_rng(0).normal
    example = example or [make(normal(size=n).astype("f")) for n in ((4, 6), 6)]
    try:
        return conformance.assert_kernel(kernel, reference, *example)
    except (AssertionError, conformance.CannotJudge) as error:
        return f"{{type(error).__name__}}: {{error}}"
reports = {{
    "right": report(kernel()),
    "one block": report(kernel(lambda x, y: y * (np.arange(y.shape[1]) < 64).astype("f"))),
    "empty": report(kernel(lambda x, y: y + 0 * (1 / len(x)))),
    "large": report(kernel(lambda x, y: y * (np.exp(x) / np.exp(x)))),
    "gradient": report(kernel(backward=lambda dx, dw: (dx, dw * 1.001))),
    "refuses": report(kernel(only_even)),
    "refuses all": report(kernel(lambda x, y: only_even(x[:, :1], y))),
    "bad reference": report(kernel(), lambda x, weight: x @ x),
}}
if framework.__name__ == "torch":
    dropped = kernel(backward=lambda dx, dw: (dx, None))
    marked = [framework.randn(n).requires_grad_() for n in ((4, 6), 6)]
    reports["unmarked"], reports["marked"] = report(dropped), report(dropped, reference, *marked)
    reports["no backward"] = report(lambda *x: reference(*x).detach(), reference, *marked)
    def beyond(x, weight):
        y = reference(x, weight).clone()
        y.detach().as_strided([y.numel() + 1], [1])[-1] = 0
        return y
    reports["beyond"] = report(beyond)
    F, labels = framework.nn.functional, framework.tensor([2, -100, 4])
    x = framework.randn(3, 5)
    plain = lambda x, y: F.nll_loss(x.log_softmax(1), y)
    reports["labels"] = report(F.cross_entropy, plain, x, labels)
    norm = lambda x: (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt()
    reports["short"] = report(lambda x: F.layer_norm(x, x.shape[1:]), norm, x.bfloat16())
print(json.dumps(reports))
"""


@pytest.fixture(
    scope="module", params=["torch", *(pytest.param(x, marks=SLOW) for x in list(WORDS)[1:])]
)
def reports(request):
    return json.loads(in_framework(request.param, SCRIPT.format(*WORDS[request.param])))


def test_a_right_kernel_conforms(reports):
    assert reports["right"].startswith("Scaled conforms to its reference in")
    assert reports["right"].endswith("cases, forward and backward")


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("one block", ["x: float32[1, 65], weight: float32[65]", "forward: output"]),
        ("empty", ["x: float32[0, 1]", "ZeroDivisionError"]),
        ("large", ["x: float32[1, 1]", "the output is nan"]),
        ("gradient", ["x: float32[1, 1]", "backward: gradient of weight"]),
        ("refuses all", ["x: float32[4, 6]", "an even width"]),
    ],
)
def test_a_fault_fails_with_its_smallest_case(reports, name, texts):
    assert reports[name].startswith("AssertionError: Scaled differs from its reference")
    assert all(text in reports[name] for text in texts), reports[name]


def test_sizes_that_a_kernel_turns_down_are_counted(reports):
    assert "conforms" in reports["refuses"]
    assert "more, as when it raises AssertionError: an even width" in reports["refuses"]


def test_a_reference_that_raises_is_no_verdict(reports):
    assert reports["bad reference"].startswith("CannotJudge: the reference of Scaled raised")


@pytest.mark.parametrize("reports", ["torch"], indirect=True)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("unmarked", "CannotJudge: Scaled gives no gradient to weight"),
        ("marked", "gradient of weight is zero"),
        ("no backward", "no output of it needs a gradient"),
        ("beyond", "writes beyond the end of a tensor"),
        ("labels", "conforms"),
        ("short", "conforms"),
    ],
)
def test_gradients_memory_labels_and_16_bits(reports, name, text):
    assert text in reports[name]


def test_it_needs_a_tensor():
    with pytest.raises(conformance.CannotJudge, match="at least one tensor"):
        conformance.assert_kernel(abs, abs, 1.0)


@SLOW
def test_every_planted_triton_fault_is_caught():
    command = [python_for("torch"), "-m", "benchmarks.audit.kernels"]
    options = {"cwd": SCRIPTS.parents[2], "env": os.environ | {"TRITON_INTERPRET": "1"}}
    output = subprocess.check_output(command, text=True, **options)
    assert output.count(" conforms to ") == len(CONTROLS)
    assert output.count(" differs from ") == len([*FAULTS, *UNTRIGGERED]) == 20
