"""Ports with their own inputs, losses and optimizers, and with weights that lie differently."""

import re

import numpy as np
import pytest

from benchmarks.ports import trial
from benchmarks.ports.catalogue import MODELS, PORTS, SLIPS
from conformance import CannotJudge, assert_conforms
from ports import TORCH, assert_sharp, diagnose, factory, place
from support import in_framework, python_for

SLOW = pytest.mark.slow


def of_port(name, *flags, mode="dynamic", planted=(), **changes):
    python_for("torch")
    python_for((port := PORTS[name]).framework)
    functions = {k: x for k, x in (port.functions | changes).items() if x}
    return trial.diagnose(f"{port.framework}_{mode}", functions, *flags, planted=planted)


def of_tokens(model, trusted="Net", *flags, target=TORCH, **functions):
    own = (f"--{k.replace('_', '-')}={factory(f'tokens_torch:{x}')}" for k, x in functions.items())
    sides = f"tokens_torch:{model}", trusted and f"tokens_torch:{trusted}"
    inputs = f"--inputs={factory('tokens_torch:batches')}"
    return diagnose(*sides, inputs, *own, *flags, target=target)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=() if (name, mode) == ("llama", "static") else SLOW)
        for name in PORTS
        for mode in ("dynamic", "static")
    ],
)
def test_a_right_port_conforms(name, mode):
    assert_sharp(0, of_port(name, mode=mode))


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("llama", "scale norm_eps gelu_gate no_shift late_schedule decay_everywhere default_beta2"),
        pytest.param("bert", "no_types positions_from_1 tanh_gelu summed_loss", marks=SLOW),
        pytest.param("llama", "kv_swapped rotary_base no_clipping", marks=SLOW),
        pytest.param("gpt2", "untied", marks=SLOW),
    ],
)
def test_all_independent_faults_are_found_in_one_run_and_nothing_else(name, planted):
    document = of_port(name, planted=planted.split())
    causes = [SLIPS[x].cause for x in planted.split()]
    found = [x["cause"] for x in document["findings"]]
    assert all(any(cause in x for x in found) for cause in causes), found
    assert all(any(cause in x for cause in causes) for x in found), found


LOADS = """
import numpy as np
sys.path.insert(0, sys.argv[1])
from batches import text
{}
np.save(sys.argv[3], logits.detach().numpy())
print("done")
"""
ORIGINAL = """
import torch, originals
torch.manual_seed(1)
logits = originals.{}().eval()(**{{k: torch.tensor(x) for k, x in text()[0].items()}}).logits
"""
CONVERTED = """
import paddle, {0}
model = {0}.{1}()
assert model.set_state_dict(paddle.load(sys.argv[2])) == ([], [])
model.eval()
logits = model(**{{k: paddle.to_tensor(x) for k, x in text()[0].items()}})[{2!r}]
"""


@SLOW
@pytest.mark.parametrize(("name", "output"), [("llama", 1), ("gpt2", "logits")])
def test_a_converted_checkpoint_gives_the_originals_outputs(tmp_path, name, output):
    path = tmp_path / "new folder" / "port.pdparams"
    assert of_port(name, "--convert", path, "--dtype=float32")["converted"] == str(path)
    converted = CONVERTED.format(*PORTS[name].model.split(":"), output)
    for framework, code in (("torch", ORIGINAL.format(name)), ("paddle", converted)):
        in_framework(framework, LOADS.format(code), MODELS, path, tmp_path / framework)
    logits = (np.load(tmp_path / f"{x}.npy") for x in ("paddle", "torch"))
    np.testing.assert_allclose(*logits, atol=1e-5)
    assert "would replace" in of_port(name, "--convert", path)["error"]


@SLOW
@pytest.mark.parametrize("framework", ["torch", "oneflow"])
def test_only_a_port_that_conforms_is_converted(tmp_path, framework):
    flags, target = ("--convert", tmp_path / "saved"), f"{framework}_dynamic"
    assert of_tokens("Unpadded", "Net", *flags, target=target)[1]["converted"] is None
    assert not any(tmp_path.iterdir())
    assert_sharp(*of_tokens("by_head", "Net", *flags, target=target))
    imports = "import conformance_oneflow._libraries\n" * (framework == "oneflow")
    script = f"{imports}import {framework}\nprint(*{framework}.load(sys.argv[1]))"
    assert "packed.weight" in in_framework(framework, script, flags[1]).split()


@SLOW
def test_a_golden_holds_the_inputs_the_loss_and_the_optimizer(tmp_path):
    flags = ("--golden-dir", tmp_path)
    assert of_port("encoder", *flags, "--update-golden")["golden"].endswith("new")
    alone = dict.fromkeys(("against_model", "against_loss", "against_optimizer", "inputs"), "")
    assert_sharp(0, of_port("encoder", *flags, **alone))
    found = of_port("encoder", *flags, planted=["late_schedule", "mean_of_means"], **alone)
    assert [x["where"] for x in found["findings"]] == ["the loss", "the learning-rate schedule"]
    assert "with an optimizer" in of_port("encoder", *flags, **alone, optimizer="")["error"]
    other = alone | {"inputs": f"{MODELS}/batches.py:text"}
    assert "is stale" in of_port("encoder", *flags, **other)["error"]


@SLOW
@pytest.mark.parametrize(
    ("model", "trusted", "more"),
    [
        ("by_head", "Net", {}),
        ("Net", "by_head", {}),
        ("Reordered", "Net", {}),
        ("Scalar", "Net", {"against_loss": "loss"}),
        ("Tied", "Tied", {}),
        ("checkpointed", "Net", {}),
        ("checkpointed", "reentrant", {"target": "torch_aot"}),
        ("compiled", "Net", {}),
        ("Net", "Net", {"target": "oneflow_static", "optimizer": "adamw"}),
    ],
)
def test_another_form_of_the_same_model_conforms(model, trusted, more):
    both = {"against_optimizer": more["optimizer"]} if "optimizer" in more else {}
    assert_sharp(*of_tokens(model, trusted, **more, **both))


@SLOW
def test_paddles_recompute_conforms():
    assert_sharp(0, of_port("llama", model=f"{MODELS}/paddle_llama.py:recomputing"))


@SLOW
@pytest.mark.parametrize(
    ("model", "trusted", "more", "wanted"),
    [
        ("Unpadded", "Net", {}, "between value and out, forward: "),
        ("Tied", "untied", {}, "head.weight, backward: it is tied to words.weight"),
        ("untied", "Tied", {}, "head.weight, backward: the weights are not tied"),
        ("recomputes_another", "Net", {}, r"out\.\w+, backward: .* activation checkpointing"),
        ("miscompiled", "Net", {}, r"head\.\w+, backward: .* the compiler"),
        ("Net", "Net", {"loss": "steeper_loss"}, "the loss, backward: gradient scaled by 1.001"),
        ("Net", "Net", {"optimizer": "adam"}, "words.weight, update: .* added to the gradient"),
        ("Net", "Net", {"optimizer": "faster_adamw"}, "words.weight, update: .* 1.001 times"),
    ],
)
def test_a_fault_is_placed(model, trusted, more, wanted):
    right = {"loss": "loss", "optimizer": "adamw"}
    status, document = of_tokens(model, trusted, **more, **{f"against_{k}": right[k] for k in more})
    assert status == 1
    assert re.match(wanted, "{}, {}: {}".format(*place(document), document["findings"][0]["cause"]))


@pytest.mark.parametrize(
    ("model", "named", "message"),
    [
        ("Net", {"optimizer": "adam"}, "--optimizer and --against-optimizer go together"),
        ("Net", {"convert": "new.safetensors"}, "the framework's own format"),
        ("Net", {"inputs": "absent.npz"}, "cannot read absent.npz"),
        pytest.param("Net", {"inputs": "untied"}, "your inputs .* raised", marks=SLOW),
        pytest.param("Net", {"loss": "loss_of_each"}, r"returned \[2\]. Return one", marks=SLOW),
        pytest.param("Net", {"loss": "loss"}, "returns none. Give --against-loss", marks=SLOW),
        pytest.param(
            "Net",
            {"optimizer": "loss", "against_optimizer": "adam"},
            "your optimizer .* raised",
            marks=SLOW,
        ),
    ],
)
def test_a_mistake_is_named(model, named, message):
    python_for("torch")
    named = {"inputs": "batches", "model": model, "against_model": "Net"} | named
    own = {k: x if "." in x else factory(f"tokens_torch:{x}") for k, x in named.items()}
    with pytest.raises(CannotJudge, match=message):
        assert_conforms(TORCH, against=TORCH, **own)


@SLOW
def test_inputs_come_from_a_file_and_must_name_the_models_arguments(tmp_path):
    python_for("torch")
    sides = (TORCH, factory("tokens_torch:Net")) * 2
    np.savez(path := tmp_path / "my batch.npz", ids=np.array([[3, 4, 0]], np.int32), gain=2)
    assert "float64: conforms" in assert_conforms(*sides, inputs=path)
    np.savez(path, tokens=[[3, 4]])
    with pytest.raises(CannotJudge, match=r"takes \(ids, gain\), but the inputs are \(tokens\)"):
        assert_conforms(*sides, inputs=path)
