"""Chainer, ONNX Runtime and TVM beyond the suite's own checks; adapter options; --dump-graph."""

import json
import os
import re
import subprocess

import pytest

from conformance._core.errors import CannotJudge
from conformance._runtime.settings import make_settings
from support import CLONE, TINY, conformance, in_framework, python_for, sabotaged

SLOW = pytest.mark.slow

# Batch norm's gradient is made to read its statistics from the forward node, each time.
REPAIR = """
from chainer.functions.normalization import batch_normalization as bn
backward, forward = bn.BatchNormalization.backward, bn.BatchNormalizationGrad.forward
nodes = []
def noting(self, *arguments):
    nodes.append(self)
    return backward(self, *arguments)
def fresh(self, inputs):
    self.node = getattr(self, "node", None) or nodes.pop()
    self.mean, self.inv_std = self.node.mean, self.node.inv_std
    return forward(self, inputs)
bn.BatchNormalization.backward, bn.BatchNormalizationGrad.forward = noting, fresh
"""


@pytest.mark.slow
def test_chainer_static_fails_at_the_last_batch_norm_and_cites_the_defect(tmp_path):
    python_for("chainer")
    result = conformance(
        "diagnose", "smoke", "--target=chainer_static", "--dtype=float32", "--json"
    )
    document = json.loads(result.stdout)
    assert result.returncode == 1
    first = document["findings"][0]
    assert (first["step"], first["phase"], first["where"]) == (1, "backward", "layer4.2.bn3.weight")
    assert "`stale_batch_statistics` shows" in document["verdicts"][-1]["notices"][0]


@SLOW
def test_chainer_static_conforms_once_that_defect_is_repaired_in_chainer(tmp_path):
    python = sabotaged(tmp_path, "chainer", REPAIR)
    result = conformance(
        "test", "-m", "chainer_static", "-k", "smoke", f"--python=chainer={python}"
    )
    assert result.returncode == 0, result.stdout
    assert "bit-identical to chainer_dynamic" in result.stdout


def run(tmp_path, target, *flags):
    python_for(target.partition("_")[0])
    (tmp_path / "tiny.toml").write_text(TINY)
    return conformance("run", "tiny.toml", "--target", target, "--out=out", *flags, cwd=tmp_path)


@SLOW
@pytest.mark.parametrize(
    ("target", "sabotage", "message"),
    [
        (
            "chainer_static",
            "import chainer; chainer.global_config.use_static_graph = False",
            "fell back",
        ),
        (
            "onnx_static",
            "import onnxruntime as x, types; off = x.GraphOptimizationLevel.ORT_DISABLE_ALL;"
            "levels = types.SimpleNamespace(ORT_ENABLE_ALL=off, ORT_DISABLE_ALL=off);"
            "x.GraphOptimizationLevel = levels",
            "optimisations were not applied",
        ),
        (
            "tvm_fused",
            "from tvm.relax import transform as x; x.FuseOps = x.DeadCodeElimination",
            "fusion was not applied",
        ),
    ],
)
def test_a_mode_that_is_not_applied_is_an_error(tmp_path, target, sabotage, message):
    framework = target.partition("_")[0]
    result = run(
        tmp_path, target, f"--python={framework}={sabotaged(tmp_path, framework, sabotage)}"
    )
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("chainer_static", "BatchNormalizationGrad"),
        *(
            pytest.param(*x, marks=SLOW)
            for x in (
                ("torch_aot", "convolution_backward"),
                ("paddle_static", "conv2d_grad"),
                ("paddle_program", "conv2d_grad"),
                ("paddle_prim", "conv2d_grad"),
                ("oneflow_static", "conv_filter_grad"),
                ("onnx_static", "ConvGrad"),
            )
        ),
    ],
)
def test_dump_graph_writes_the_backward_pass_too(tmp_path, target, text):
    assert run(tmp_path, target, "--steps=1", "--dump-graph", "my graphs").returncode == 0
    files = (tmp_path / "my graphs" / target / "tiny-float32").iterdir()
    assert any(text.encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize(
    ("option", "message"),
    [("onnx.modle=x", "Did you mean `onnx.model`"), ("onnx.model", "ADAPTER.NAME=VALUE")],
)
def test_a_mistake_in_an_option_is_named(option, message):
    with pytest.raises(CannotJudge, match=message):
        make_settings(options=[option])


# As an exporter would write it: other names, a fixed batch, MatMul and Add, and one wrong eps.
EXPORT = """
import numpy as np, onnx
from onnx import helper, numpy_helper
from conformance import Setup
from conformance._spec.models.resnet50 import RESNET50
from conformance_onnx import _files, _nodes
setup = Setup(mode="", dtype="float32", device="cpu", threads=1, classes=10, image_size=33,
    bn_eps=1e-5, bn_momentum=0.1, learning_rate=1, momentum=0, weight_decay=0)
random = np.random.RandomState(0)
weights = {k: random.rand(*x).astype("f4") for k, x in RESNET50.shapes(10, 1).items()}
nodes = _nodes.own_nodes(setup)[:-1] + [
    helper.make_node("Reshape", ["avgpool", "shape"], ["flat"]),
    helper.make_node("MatMul", ["flat", "fc.weight"], ["product"]),
    helper.make_node("Add", ["fc.bias", "product"], ["fc"]),
]
next(x for x in nodes if x.name == "layer2.1.bn2").attribute[0].f = 1e-3
other = lambda name: name[::-1].upper()
for node in nodes:
    node.name, node.input[:], node.output[:] = "", map(other, node.input), map(other, node.output)
stored = weights | {"fc.weight": weights["fc.weight"].T, "shape": np.array([1, 2048])}
declare = lambda name: [helper.make_tensor_value_info(other(name), 1, None)]
constants = [numpy_helper.from_array(x, other(k)) for k, x in stored.items()]
graph = helper.make_graph(nodes, "", declare("images"), declare("fc"), constants)
onnx.save(helper.make_model(graph), sys.argv[1])
read = _files.read_model(__import__("pathlib").Path(sys.argv[1])).weights
print(all(np.array_equal(read[name], x) for name, x in weights.items()))
"""


@SLOW
def test_a_users_onnx_file_is_matched_by_wiring_and_judged(tmp_path):
    assert in_framework("onnx", EXPORT, tmp_path / "my model.onnx") == "True"
    flags = ("--target=onnx_static", "--option=onnx.model=my model.onnx")
    (tmp_path / "tiny.toml").write_text(TINY)
    result = conformance("diagnose", "tiny.toml", *flags, cwd=tmp_path)
    assert re.search(r"layer2.1.bn2, forward(?s:.*)eps is 1e-3", result.stdout)
    assert "Pass --classes 10" in conformance("diagnose", "smoke", *flags, cwd=tmp_path).stderr
    for size, message in ((2**20, "is truncated"), (0, "is truncated"), (2**31, "over the limit")):
        os.truncate(tmp_path / "my model.onnx", size)
        assert message in conformance("diagnose", "smoke", *flags, cwd=tmp_path).stderr


@SLOW
def test_a_tuning_log_is_made_from_a_dumped_graph_and_applied(tmp_path):
    assert run(tmp_path, "tvm_fused", "--eval-only", "--dump-graph=graphs").returncode == 0
    graph = next(tmp_path.glob("graphs/*/*/eval-*.tir.py"))
    tune = [python_for("tvm"), CLONE / "examples" / "tune_tvm.py", graph, tmp_path / "log", "4"]
    subprocess.run(tune, check=True, capture_output=True)
    flags = ("--eval-only", "--replay-every=1", "--option=tvm.tuning_log=log")
    assert run(tmp_path, "tvm_fused", *flags).returncode == 0
    assert "from the tuning log" in (tmp_path / "out" / "tvm_fused" / "run.json").read_text()
    assert "fits no kernel" in run(tmp_path, "tvm_unfused", *flags, "--dtype=float64").stderr
    assert "no tuning log" in run(tmp_path, "tvm_fused", "--option=tvm.tuning_log=graphs").stderr
