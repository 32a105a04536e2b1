"""The adapters on the real frameworks, outside the suite's own checks."""

import numpy as np
import pytest

from conformance._spec.call import Call, TensorCheck
from conformance._spec.conventions import BIASED_RUNNING_VARIANCE
from conformance._spec.operators.batch_norm import BatchNorm
from conformance._spec.optimizers.check import Update, update_check
from conformance._spec.optimizers.equations import SGD
from conformance._spec.precision import PRECISIONS
from conformance._training.worker.replay.isolate import isolate
from operator_cases import CASES, RUNNING, X, draw
from support import MLP, TINY, conformance, in_framework, python_for, sabotaged, wrong_when_alone

FRAMEWORKS = ("torch", "paddle", "oneflow")
SLOW = pytest.mark.slow


def operator_checks(bounds, biased):
    for name, (operator, *arguments) in CASES.items():
        named = dict(zip("abcde", arguments, strict=False))
        if name == "cross entropy":
            named["labels"] = named.pop("b")
        call = Call(operator, "forward", named)
        yield name, call, call.bound(bounds)
        if getattr(operator, "training", True):
            dy = draw(*np.shape(call()), seed=5) if np.ndim(call()) else 1.0
            for index, allowed in enumerate(operator.backward_bound(bounds, dy, *arguments)):
                backward = Call(operator, "backward", {"gradient": dy} | named, index)
                yield f"{name}, gradient {index}", backward, allowed
    norm = BatchNorm(1e-5, 0.125, conventions=(BIASED_RUNNING_VARIANCE,) * biased)
    for index, allowed in enumerate(norm.track_bound(bounds, X, *RUNNING)):
        arguments = {"x": X, "mean": RUNNING[0], "variance": RUNNING[1]}
        yield f"buffer {index}", Call(norm, "track", arguments, index), allowed


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("torch_dynamic", "float64"),
        ("paddle_static", "float32"),
        ("oneflow_dynamic", "float32"),
        pytest.param("oneflow_static", "float32", marks=SLOW),
        pytest.param("paddle_prim", "float32", marks=SLOW),
    ],
)
def test_each_reference_operator_agrees_with_the_frameworks(tmp_path, target, dtype):
    bounds = PRECISIONS[dtype]
    checks = [
        TensorCheck("", name, "", None, np.asarray(call()), allowed + bounds.tiny, call)
        for name, call, allowed in operator_checks(bounds, biased="paddle" in target)
    ]
    state = [draw(50, seed=seed) for seed in range(3)]
    update = Update(SGD(0.125, 0.5, 0.25), count=2)
    checks.append(update_check("sgd", update, bounds, *state, *state[:2]))
    assert wrong_when_alone(target, tmp_path, dtype, isolate(checks)) == {}


RESUME = """
import importlib, numpy as np
from conformance import Batch, Setup
from conformance._spec.models.resnet50 import RESNET50
from conformance._spec.reference import trainer as reference
framework, mode = sys.argv[1:]
setup = Setup(mode=mode, dtype="float32", device="cpu", threads=1, classes=10, image_size=33,
    bn_eps=0.5, bn_momentum=0.25, learning_rate=0.125, momentum=0.5, weight_decay=0.25)
random = np.random.RandomState(0)
values = {k: (random.rand(*s) + 0.5 if len(s) == 1 else random.randn(*s) / 64).astype("f4")
    for k, s in RESNET50.shapes(10, 33).items()}
velocities = {k: -values[k] for k in RESNET50.parameters}
batch = Batch(random.randn(2, 3, 33, 33).astype("f4"), np.array([1, 7]))
module = importlib.import_module(f"conformance_{framework}").adapter.module
seen = []
for trainer in (importlib.import_module(module).build(setup), reference.build(setup)):
    for _ in range(2):
        trainer.load(values, velocities)
        seen += [trainer.evaluate(batch).logits.copy(), trainer.train_step(batch)]
        seen += [trainer.read("fc.weight", x).copy() for x in ("value", "gradient", "velocity")]
        seen.append(trainer.read("bn1.running_mean").copy())
print(max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(seen[:12], seen[12:])))
"""


@pytest.mark.parametrize(
    "target",
    [
        "paddle_dynamic",
        *(
            pytest.param(x, marks=SLOW)
            for x in (
                "torch_dynamic",
                "oneflow_dynamic",
                "paddle_static",
                "paddle_program",
                "oneflow_static",
            )
        ),
    ],
)
def test_loaded_state_and_unusual_settings_take_effect(target):
    framework, mode = target.split("_")
    assert float(in_framework(framework, RESUME, framework, mode)) < 1e-3


def run_tiny(tmp_path, target, *flags, **variables):
    # Outside a graph, OneFlow's proxies of the MLP's weights raise before any check can.
    (tmp_path / "tiny.toml").write_text(TINY if target == "oneflow_static" else MLP)
    arguments = (tmp_path / "tiny.toml", "--target", target, "--out", tmp_path / "out", *flags)
    result = conformance("run", *arguments, **variables)
    assert result.returncode == 2
    assert not list((tmp_path / "out").iterdir())
    return result.stderr


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_gpu_that_is_not_there_is_an_error(tmp_path, framework):
    python_for(framework)
    message = run_tiny(tmp_path, f"{framework}_dynamic", "--device=cuda", CUDA_VISIBLE_DEVICES="")
    assert "sees 0 GPUs" in message


@pytest.mark.parametrize(
    ("target", "sabotage", "message"),
    [
        ("torch_aot", "import torch; torch.compile = lambda f, **_: f", "fell back silently"),
        (
            "paddle_static",
            "import paddle; paddle.jit.enable_to_static(False)",
            "fell back silently",
        ),
        (
            "paddle_prim",
            "import paddle; paddle.base.core._set_prim_all_enabled = lambda _: None",
            "prim was not applied",
        ),
        (
            "oneflow_static",
            "from conformance_oneflow._libraries import flow;"
            "flow.nn.Graph.__call__ = lambda self, *x: self.build(*x)",
            "fell back silently",
        ),
    ],
)
def test_a_silent_fallback_is_an_error(tmp_path, target, sabotage, message):
    framework = target.split("_")[0]
    python = sabotaged(tmp_path, framework, sabotage)
    assert message in run_tiny(tmp_path, target, f"--python={framework}={python}")


def test_cinn_without_cinn_is_a_skip_with_the_reason():
    python_for("paddle")
    result = conformance("test", "-m", "paddle_cinn", "-k", "smoke and precision")
    assert result.returncode == 2
    assert "paddle_cinn: skipped: Paddle" in result.stdout


def test_cinn_that_falls_back_is_an_error():
    script = """
import paddle
from conformance import Refused
from conformance_paddle._to_static import StaticLayer
class Layer(paddle.nn.Layer):
    def forward(self, x):
        return paddle.in_dynamic_mode(), x * x
try:
    StaticLayer(Layer(), "cinn")(paddle.ones([2]))
except Refused as error:
    print(error)
"""
    assert "CINN was not applied" in in_framework("paddle", script)


def test_a_torchvision_for_another_torch_names_the_fix(tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('nms does not exist')")
    python = sabotaged(tmp_path, "torch", f"sys.path.insert(0, {str(tmp_path)!r})")
    message = run_tiny(tmp_path, "torch_dynamic", f"--python=torch={python}")
    assert "(nms does not exist). Install both from one index" in message
