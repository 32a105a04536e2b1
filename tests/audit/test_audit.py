"""Audits of real PyTorch scripts: what they find, and what they leave alone."""

import subprocess
from textwrap import dedent

import pytest

from audit_cases import assert_found, assert_same_losses, assert_sharp
from benchmarks.audit.catalogue import CONTROLS, FAULTS, PUBLISHED, UPSTREAM, VARIED
from benchmarks.audit.trial import SCRIPTS
from support import python_for

PLANTED = SCRIPTS / "planted.py"
LOOP = """\
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(forward=lambda x: x):
    optimizer.zero_grad()
    forward(model(torch.randn(5, 4))).square().mean().backward()
    optimizer.step()
class Halved(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.sin())
    backward = staticmethod(lambda context, dy: dy / 2)
"""


def quick_only(names, *quick):
    assert set(quick) <= set(names)
    return [pytest.param(x, marks=[pytest.mark.slow] * (x not in quick)) for x in names]


@pytest.fixture
def audit_loop(audit, tmp_path):
    def run(code):
        (path := tmp_path / "train.py").write_text(LOOP + dedent(code))
        return audit(path)

    return run


@pytest.mark.parametrize(
    "name",
    quick_only(
        FAULTS,
        *("softmax_off", "custom_backward_off", "softplus_formula", "weight_changed"),
        *("checkpoint_forgets", "masked_row", "compiled_gradient_off", "uncorrected"),
        *("clips_scaled", "gradient_dropped"),
    ),
)
def test_a_planted_fault_is_placed_and_explained(audit, name):
    assert_found(audit("--steps=2", PLANTED, name), FAULTS[name])


@pytest.mark.parametrize("name", quick_only(UPSTREAM, "lone_sample", "ctc_of_scores"))
def test_a_fault_of_the_wheels_is_placed_and_gone_once_it_is_avoided(audit, name):
    assert_found(audit(SCRIPTS / "upstream.py", name), UPSTREAM[name])
    assert audit(SCRIPTS / "upstream.py", name, "avoided")["verdict"] == "conforms"


@pytest.mark.parametrize("name", quick_only(CONTROLS, "checkpoint bfloat16", "RMSprop"))
def test_a_right_variant_conforms(audit, name):
    assert_sharp(audit("--steps=2", PLANTED, *name.split()))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", VARIED)
def test_a_right_script_of_another_kind_conforms(audit, name, dtype):
    assert_sharp(audit(SCRIPTS / "varied.py", name, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in PUBLISHED if "llama" in x or "lightning" in x])
def test_a_published_model_conforms(audit, name):
    assert_sharp(audit(SCRIPTS / "published.py", *name.split()))


@pytest.mark.parametrize(
    "name",
    quick_only(
        ["plain", "checkpoint bfloat16", "fused float16", "compiled counts_calls", "inductor"],
        "plain",
    ),
)
def test_the_losses_are_the_same_without_the_audit(audit, name):
    assert_same_losses(audit, "torch", f"planted.py {name}")


def test_what_is_odd_but_not_wrong_is_a_notice(audit):
    result = audit("--steps=1", PLANTED, "unused", "left_out", "straight_through")
    assert result["verdict"] == "conforms"
    assert "straight-through" in result["notices"][0]
    assert result["notices"][1:] == [
        "got a gradient, but is in no optimizer: embedding.weight",
    ]
    whole = audit("--every=1", PLANTED, "unused")
    assert whole["notices"] == ["never got a gradient: spare.weight, spare.bias"]
    [notice] = audit("--steps=1", PLANTED, "SGD", "tiny_rate")["notices"]
    assert "lost to rounding in float32" in notice


def test_a_call_that_cannot_be_judged_is_named_and_not_passed(audit_loop):
    result = audit_loop("""
        def doubled(x: torch.Tensor) -> torch.Tensor:
            assert x.dtype == torch.float32, "only float32"
            return torch.from_numpy(x.numpy().cumsum())
        own = torch.library.custom_op("mine::doubled", doubled, mutates_args=())
        for _ in range(3):
            step(lambda y: y * own(torch.ones(2)))
    """)
    assert result["verdict"] == "inconclusive"
    assert result["coverage"]["forward"]["unjudged"] == 3
    assert "mine.doubled" in result["doubt"]


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("step(); 1 / 0", "raised ZeroDivisionError: division by zero (after 1 step)"),
        ("step(); sys.exit(3)", "exited with status 3 (after 1 step)"),
        ("step(); sys.exit()", "exited early, after 1 step of 3"),
        ("model(torch.ones(4)).sum().backward()", "never trained: it took no optimizer step"),
    ],
)
def test_a_script_that_stops_short_is_not_passed(audit_loop, code, error):
    result = audit_loop(code)
    assert result["verdict"] == "inconclusive"
    assert error in result["error"]


def test_findings_outlive_a_crash(audit_loop):
    result = audit_loop("step(Halved.apply); import os; os._exit(9)")
    assert [x["operator"] for x in result["findings"]] == ["Halved"]
    assert result["error"]


def test_without_an_optimizer_a_step_is_a_backward_pass(audit_loop):
    result = audit_loop("""
        del optimizer
        for i in range(9):
            model(torch.randn(5, 4)).square().mean().backward()
            print(i)
    """)
    assert (result["verdict"], result["output"].split()) == ("conforms", ["0", "1", "2"])


def test_the_loss_of_a_later_micro_batch_is_part_of_the_forward_pass(audit_loop):
    result = audit_loop("""
        for shift in (1e3, -1e3):
            (model(torch.randn(5, 4)) + shift).log().mean().backward()
        optimizer.step()
    """)
    assert [(x["phase"], x["operator"]) for x in result["findings"]] == [("forward", "aten.log")]


def test_a_gradient_that_is_only_rounding_residue_is_no_lost_update(audit_loop):
    result = audit_loop("""
        for _ in range(3):
            step(lambda y: (y - y.mean(0)).sin())
    """)
    assert (result["verdict"], result["notices"]) == ("conforms", [])


def test_a_wrong_batch_norm_in_training_is_a_finding(audit_loop):
    result = audit_loop("""
        library = torch.library.Library("aten", "IMPL")
        def wrong(x, weight, bias, mean, variance, training, momentum, eps):
            centre, scale = x.mean(0), (x.var(0, unbiased=False) + eps).rsqrt()
            return (x - centre) * scale * weight + bias + 0.01 * x.sin(), centre, scale
        library.impl("native_batch_norm", wrong, "CPU")
        norm = torch.nn.BatchNorm1d(2, track_running_stats=False)
        for _ in range(3):
            step(norm)
    """)
    first = result["findings"][0]
    assert (first["phase"], first["operator"]) == ("forward", "aten.native_batch_norm")


def test_a_checkpoint_that_also_returns_indices_must_recompute_the_same(audit_loop):
    result = audit_loop("""
        import itertools, torch.utils.checkpoint as own
        count = itertools.count(1)
        def region(x):
            return x.argmax(1), x * next(count)
        for _ in range(3):
            step(lambda y: own.checkpoint(region, y, use_reentrant=True)[1])
    """)
    assert "checkpoint" in [x["operator"] for x in result["findings"]]


def test_a_custom_function_with_defaults_and_a_setup_is_named_and_reproduced(audit, tmp_path):
    code = """
        SLOPE = 3.0
        class Steep(torch.autograd.Function):
            @staticmethod
            def forward(x, unused=1.0):
                return 3 * x
            @staticmethod
            def setup_context(context, inputs, output):
                context.slope = SLOPE
            @staticmethod
            def backward(context, dy):
                return 1.01 * context.slope * dy, None
        class Defaults(torch.autograd.Function):
            forward = staticmethod(lambda context, x, unused=1.0: x.sin())
            backward = Halved.backward
        for function in (Steep, Defaults, Defaults):
            step(function.apply)
    """
    (path := tmp_path / "train.py").write_text(LOOP + dedent(code))
    result = audit("--reproducer", tmp_path, path)
    assert [x["operator"] for x in result["findings"]] == ["Steep", "Defaults"]
    assert all(x["context"].endswith("gradient of x") for x in result["findings"])
    command = [python_for("torch"), result["reproducer"]]
    alone = subprocess.run(command, capture_output=True, text=True)
    assert alone.stdout.splitlines()[-1].startswith("differs"), alone.stderr
