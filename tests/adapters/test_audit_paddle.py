"""Audits of real Paddle scripts: what they find, and what they leave alone."""

import json
import subprocess
from textwrap import dedent

import pytest

from audit_cases import assert_found, assert_same_losses, assert_sharp, cases_of
from benchmarks.audit.trial import SCRIPTS, audits
from support import conformance, python_for

SLOW = pytest.mark.slow
LOOP = """\
import paddle
import paddle.nn.functional as F
paddle.seed(0)
model = paddle.nn.Linear(4, 6)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
def train(forward=lambda y: y, between=lambda: None, steps=3):
    for _ in range(steps):
        optimizer.clear_grad()
        forward(model(paddle.randn([5, 4]))).square().mean().backward()
        between()
        optimizer.step()
static, eager = paddle.jit.to_static(full_graph=True), paddle.in_dynamic_mode
class Halved(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x * 1
    @staticmethod
    def backward(context, dy):
        return dy / 2
"""


@pytest.fixture(scope="module")
def audit():
    python_for("paddle")
    with audits("paddle") as function:
        yield function


@pytest.fixture
def script(tmp_path):
    def write(code):
        (path := tmp_path / "train.py").write_text(LOOP + dedent(code))
        return path

    return write


@pytest.mark.parametrize(
    ("file", "name", "fault"),
    [
        *cases_of("paddle-faults", "softmax_off", "root_of_zero", "clipping_off"),
        *cases_of("paddle-upstream", "overlapping_windows", "static_written_after_reshape"),
    ],
)
def test_a_fault_is_placed_and_explained(audit, file, name, fault):
    assert_found(audit("--steps=1", file, name), fault)


@pytest.mark.parametrize(
    ("file", "name", "_"),
    [
        *cases_of("paddle-controls", "plain"),
        *cases_of("paddle-loops", "confident"),
        *cases_of("paddle-calls"),
        *cases_of("paddle-models"),
    ],
)
def test_a_right_script_conforms(audit, file, name, _):
    result = audit("--steps=2", file, *name.split())
    assert_sharp(result)
    assert "Paddle is followed by outermost function call" in result["summary"]
    if "static" in name or name.endswith(" sot"):  # SOT leaves the controls' small regions alone.
        assert result["evidence"]["to_static calls that ran a static program"] >= 2


@SLOW
@pytest.mark.parametrize(
    "command",
    [
        *(f"paddle_planted.py {x}" for x in ("plain", "static", "sot", "reentrant_recompute")),
        *(f"paddle_loops.py {x}" for x in ("static_twice", "adversarial", "averaged", "loader")),
        "paddle_models.py resnet18",
        "paddle_models.py transformer AdamW static",
        "paddle_calls.py gru",
    ],
)
def test_the_losses_are_the_same_without_the_audit(audit, command):
    assert_same_losses(audit, "paddle", command)


@pytest.mark.parametrize(
    ("code", "phase", "operator", "cause"),
    [
        ("def f(y): return Halved.apply(y)\ntrain(static(f))", "backward", "Halved", "by 0.5"),
        pytest.param(
            "def f(y): return y * 2 if eager() else y.detach() * 2\n"
            "train(lambda y: y + static(f)(y))",
            *("backward", "to_static", "an output has no gradient"),
            marks=SLOW,
        ),
        pytest.param(
            "def f(y): return [y * 2] if eager() else [y * 2, y * 3]\n"
            "train(lambda y: static(f)(y)[0])",
            *("forward", "to_static", "returns 2 tensors, and 1 in eager mode"),
            marks=SLOW,
        ),
        (
            "norm = paddle.linalg.norm\n"
            "paddle.linalg.norm = lambda *args: norm(*args) * 1.1\n"
            "train(between=lambda: paddle.nn.utils.clip_grad_norm_(model.parameters(), 0.01))",
            *("update", "paddle.nn.utils.clip_grad_norm_", "scaled by 0.8"),
        ),
    ],
    ids=["layer in a region", "dropped gradient", "another output", "clipping"],
)
def test_a_fault_in_a_small_loop_is_named(audit, script, code, phase, operator, cause):
    first = audit("--steps=1", script(code))["findings"][0]
    assert (first["phase"], first["operator"]) == (phase, operator)
    assert cause in first["cause"]
    assert "train.py:" in first["source"]


@pytest.mark.parametrize(
    ("code", "doubt"),
    [
        ("train(F.gumbel_softmax)", "gumbel_softmax"),
        pytest.param(
            "def f(y):\n    y = y.sin()\n    return paddle.grad(y.tanh().sum(), y)[0] * y\n"
            "train(static(f))",
            "it has a backward pass inside",
            marks=SLOW,
        ),
        pytest.param(
            "train(lambda y: paddle.grad(y.tanh().sum(), y, create_graph=True)[0])",
            "TanhDoubleGradNode",
            marks=SLOW,
        ),
        pytest.param(
            "def f(y): return y + paddle.rand([1]) if eager() else y + 1\ntrain(static(f))",
            "draws other random numbers",
            marks=SLOW,
        ),
    ],
)
def test_what_cannot_be_judged_is_named_and_not_passed(audit, script, code, doubt):
    result = audit(script(code))
    assert (result["verdict"], result["findings"]) == ("inconclusive", [])
    assert doubt in result["doubt"]


@pytest.mark.parametrize(("error", "verdict"), [(0, "conforms"), (0.001, "inconclusive")])
def test_a_graph_whose_relu_flips_in_float64_must_match_eager_mode(audit, script, error, verdict):
    code = f"""
        def f(y):
            zero, one = y - y.detach(), paddle.ones_like(y)
            return y + F.relu(one + 1e-9 - one + zero) + zero * (0 if eager() else {error})
        train(static(f))
    """
    result = audit("--steps=1", script(code))
    assert (result["verdict"], result["findings"]) == (verdict, [])
    assert ("ill-conditioned" in result["doubt"]) == bool(error)


@SLOW
def test_a_region_that_was_not_compiled_is_a_notice(audit, script):
    result = audit(script("train(paddle.jit.to_static(lambda y: y * 2, full_graph=False))"))
    assert "ran in dynamic mode" in result["notices"][0]
    assert not result["evidence"]


@SLOW
def test_a_program_is_not_passed(audit, script):
    result = audit(
        script("""
            paddle.enable_static()
            loss = paddle.static.nn.fc(paddle.static.data("x", [5, 4]), 2).mean()
            paddle.optimizer.SGD(0.1).minimize(loss)
            executor = paddle.static.Executor()
            executor.run(paddle.static.default_startup_program())
            for _ in range(5):
                executor.run(feed={"x": __import__("numpy").ones((5, 4), "float32")})
        """)
    )
    assert result["verdict"] == "inconclusive"
    assert "Executor" in result["coverage"]["update"]["why"]


@SLOW
@pytest.mark.parametrize(
    "name", ["overlapping_windows", "frozen_layer_norm", "static_written_after_reshape"]
)
def test_the_reproducer_shows_the_fault_by_itself(tmp_path, name):
    python, file = python_for("paddle"), SCRIPTS / "paddle_calls.py"
    result = conformance("audit", "--steps", "1", "--json", "--reproducer", tmp_path, file, name)
    assert result.returncode == 1
    command = [python, "-I", json.loads(result.stdout)["reproducer"]]
    alone = subprocess.run(command, capture_output=True, text=True)
    assert (alone.returncode, "differs: " in alone.stdout) == (1, True), alone.stderr


@SLOW
def test_a_later_step_is_audited_after_some_that_are_not(script):
    python_for("paddle")
    path = script("train(steps=4); train(Halved.apply, steps=2)")
    found = json.loads(conformance("audit", "--every", "4", "--json", path).stdout)
    assert (found["steps"], found["audited"]) == (6, 2)
    assert [(x["step"], x["operator"]) for x in found["findings"]] == [(4, "Halved")]


@SLOW
def test_a_block_is_audited_and_the_framework_put_back(script):
    path = script("""
        import conformance
        before = paddle.tanh, paddle.Tensor.backward, type(optimizer).step
        with conformance.audit():
            train(paddle.tanh)
        assert before == (paddle.tanh, paddle.Tensor.backward, type(optimizer).step)
        with conformance.audit():
            train(Halved.apply)
    """)
    result = subprocess.run([python_for("paddle"), path], capture_output=True, text=True)
    assert "gradient of input 0 scaled by 0.5" in result.stderr.partition("AssertionError")[2]


def test_a_listed_defect_that_shows_differs_and_a_convention_is_a_notice(audit, script):
    path = script("train(lambda y: F.log_softmax(300 * y) / 100)")
    [found] = audit("--steps=1", path)["findings"][:1]
    assert found["accept"] == "--accept floored_logits"
    assert audit("--steps=1", "--accept=floored_logits", path)["verdict"] == "conforms"
    code = "train(lambda y: F.embedding(paddle.arange(5), y, padding_idx=1))"
    result = audit("--steps=1", script(code))
    assert result["verdict"] == "conforms"
    assert "follows `zero_at_padding`" in result["notices"][0]


def test_a_wrong_gradient_is_not_blamed_on_the_script(audit, script):
    result = audit("--steps=1", script("train(lambda y: paddle.prod(F.relu(y), 1))"))
    assert result["findings"][0]["operator"] == "paddle.prod"
    assert "script" not in result["findings"][0]["cause"]


def test_a_nan_between_audited_steps_is_found(audit, script):
    path = script("train(steps=7); train(lambda y: y + (0 * y).sqrt(), steps=1); train()")
    [found] = audit("--every=100", path)["findings"]
    assert (found["step"], found["phase"]) == (7, "update")


def test_a_layer_on_another_thread_is_not_passed(audit, script):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        train(lambda y: y + pool.submit(paddle.nn.Tanh(), y.detach()).result())
    """
    result = audit(script(code))
    assert (result["verdict"], "another thread" in result["doubt"]) == ("inconclusive", True)
