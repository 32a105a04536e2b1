"""How goldens, pins and reports keep precisions, splits, layouts and devices apart."""

import dataclasses
import json
import shutil

import msgspec
import numpy as np
import pytest

from conformance import Refused
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._core.verdict import Finding
from conformance._io.goldens.pins import load_pin, save_pin
from conformance._io.recipes import BUILT_IN, load_recipe
from conformance._io.results.result import Result
from conformance._io.targets import REFERENCE, find_target
from conformance._report.files import Outputs
from conformance._runtime.settings import make_settings
from conformance._runtime.worker.machine import describe_driver
from conformance._spec.call import Call, TensorCheck
from conformance._spec.operators.batch_norm import BatchNorm
from conformance._spec.operators.losses import CrossEntropy
from conformance._spec.reference import trainer as reference
from conformance._training.checker import Checker
from conformance._training.clients import platform_of, setup_for, training_job
from conformance._training.diagnose import finding_reproducer
from conformance._training.goldens import GoldenStore
from conformance._training.worker.replay.axis_causes import explain_on_axes
from conformance._training.worker.replay.isolate import isolate
from conformance._training.worker.service import TrainingService
from support import SMOKE, changed, conformance, one_step, python_for, shell_script

TORCH = find_target("torch_dynamic")
TWO_RANKS = load_recipe("smoke", {"ranks": 2})
NORM, LOSS = BatchNorm(1e-5, 0.1, True, 4, 2), CrossEntropy()


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_shipped_goldens_hold_every_precision_and_two_ranks(name):
    whole, split = (
        json.loads((SHIPPED_GOLDENS / name / x / "reference.json").read_text())
        for x in ("", "ranks-2")
    )
    first = [whole["envelopes"][x]["bounds"]["loss"][0] for x in ("float32", "tf32", "bfloat16")]
    assert first == sorted(set(first))
    assert "float16" in whole["envelopes"]
    assert split["recipe_digest"] == load_recipe(name, {"ranks": 2}).digest
    assert split["inputs_digest"] == whole["inputs_digest"]
    # Only batch norm makes a loss depend on the split.
    same = split["losses"][0] == pytest.approx(whole["losses"][0], rel=1e-12)
    assert same == bool(load_recipe(name).config)


@pytest.mark.slow
def test_what_a_golden_lacks_is_measured_and_stored_only_on_request(pool, tmp_path):
    whole = load_recipe(str(one_step(tmp_path)))
    split, root = load_recipe(str(one_step(tmp_path)), {"accumulate": 2}), tmp_path / "golden"
    with pytest.raises(CannotJudge, match="is missing"):
        GoldenStore(root, pool).golden(split)
    GoldenStore(root, pool).update_golden(whole, True)
    checker = Checker(pool, store := GoldenStore(root, pool))
    verdict = checker.golden(REFERENCE, split, "float64")
    assert verdict.conforms
    assert "measured for this run" in verdict.summary
    assert not checker.judge_golden(checker.run(REFERENCE, whole, "float64"), split).conforms
    assert not store.path(split).exists()
    live = store.bounds(split, "bfloat16")

    shutil.rmtree(pool.scratch / "update-short")
    said = GoldenStore(root, pool).update_golden(split, False, ["float32", "bfloat16"])
    assert said == f"{root}/short/accumulation-2/reference.json: new; added the bounds for bfloat16"
    store = GoldenStore(root, pool)
    assert store.bounds(split, "bfloat16") == live
    assert not store.is_live(split, "bfloat16")


def test_each_axis_has_a_pin_of_its_own(tmp_path, run32):
    plain = make_settings(threads=1)
    setups = [
        setup_for(TORCH, SMOKE, "float32", plain),
        setup_for(TORCH, SMOKE, "bfloat16", plain),
        setup_for(TORCH, TWO_RANKS, "float32", plain),
        setup_for(TORCH, load_recipe("smoke", {"accumulate": 2}), "float32", plain),
        *(
            setup_for(TORCH, SMOKE, "float32", dataclasses.replace(plain, **change))
            for change in ({"channels_last": True}, {"device": "cuda"}, {"device": "npu:1"})
        ),
    ]
    for setup in setups:
        info = changed(run32, platform=platform_of(setup)).info
        assert load_pin(tmp_path, info) is None
        save_pin(tmp_path, info)
    shipped = json.loads((SHIPPED_GOLDENS / "smoke" / "paddle_static.json").read_text())
    assert set(shipped["pins"][0]["platform"]) <= set(platform_of(setups[0]))
    assert not {"accumulation", "layout"} & set(platform_of(setups[0]))


@pytest.mark.parametrize(
    ("recipe", "dtype", "last", "axis"),
    [
        (TWO_RANKS, "float32", False, "ranks"),
        (SMOKE, "float16", False, "float16"),
        (SMOKE, "float32", True, "channels_last"),
    ],
)
def test_an_axis_that_an_adapter_does_not_declare_is_a_skip(recipe, dtype, last, axis):
    with pytest.raises(Skipped, match=f"lacks the axis `{axis}`"):
        setup_for(find_target("onnx_static"), recipe, dtype, make_settings(channels_last=last))


@pytest.mark.parametrize(
    ("target", "flag", "reason"),
    [
        ("torch_dynamic", "--precision=tf32", "needs an NVIDIA GPU"),
        ("paddle_dynamic", "--precision=tf32", "needs an NVIDIA GPU"),
        ("oneflow_dynamic", "--precision=tf32", "only on an NVIDIA GPU"),
        ("paddle_static", "--precision=bfloat16", "turns auto_cast off on a CPU"),
        ("paddle_program", "--ranks=2", "not for a hand-built Program"),
        ("oneflow_static", "--accumulate=2", "Use oneflow_dynamic"),
        ("oneflow_dynamic", "--channels-last", "no channels-last batch norm on a CPU"),
    ],
)
@pytest.mark.slow
def test_what_a_framework_would_ignore_is_a_skip(target, flag, reason):
    python_for(target.partition("_")[0])
    result = conformance("test", "-m", target, "-k", "smoke and replay", flag)
    assert result.returncode == 2
    assert f"{target}: skipped: " in result.stdout
    assert reason in result.stdout


def test_an_adapter_that_autocasts_must_tell_its_loss_scale(tmp_path):
    job = training_job(TORCH, SMOKE, setup_for(TORCH, SMOKE, "float16", make_settings()))
    with pytest.raises(Refused, match="needs `loss_scale`"):
        TrainingService(job | {"module": reference.__name__}, tmp_path).introduce()


def wrong_check(operator, what, index, fault):
    random = np.random.RandomState(0)
    x, dy, weight = random.randn(8, 3, 2, 2), random.randn(8, 3, 2, 2), random.randn(3)
    arguments = {"x": x, "bn.weight": weight, "bn.bias": weight}
    if operator is LOSS:
        dy, arguments = 1.0, {"fc": x[:, :, 0, 0], "labels": np.arange(8) % 3}
    call = Call(operator, "forward", arguments)
    if index is not None:
        call = Call(operator, "backward", {"gradient": dy} | arguments, index)
    return TensorCheck(
        call.method, "loss" if operator is LOSS else "bn", what, fault(call), call(), 1e-9, call
    )


def synchronised(call):
    return NORM.unsharded().forward(*call.arguments.values())


def without_last_shard(call):
    return call() * (np.arange(8) < 6)[:, None, None, None]


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ((NORM, "output", None, synchronised), "over the whole batch"),
        ((LOSS, "input gradient", 0, lambda x: 2 * x()), "micro-batches are summed"),
        ((LOSS, "input gradient", 0, lambda x: x() / 512), "loss is not multiplied"),
        ((NORM, "gradient", 1, lambda x: x() / 512), "divided twice"),
        ((NORM, "input gradient", 0, without_last_shard), "first rank 1, micro-batch 1"),
    ],
)
def test_the_cause_is_named(check, cause):
    recipe = load_recipe("standard", {"ranks": 2, "accumulate": 2})
    setup = setup_for(TORCH, recipe, "float16", make_settings())
    assert cause in explain_on_axes(setup, 512, [wrong_check(*check)])[1].text


@pytest.mark.parametrize(
    ("dtype", "operator", "reason"),
    [("bfloat16", NORM.unsharded(), "as it ran under bfloat16"), ("float32", NORM, "several")],
)
def test_no_reproducer_runs_another_computation(run32, dtype, operator, reason):
    finding = Finding(step=0, phase="backward", where="bn", error=1, allowed=0)
    cases = isolate([wrong_check(operator, "gradient", 1, lambda call: call())])
    replay = msgspec.structs.replace(run32.info.replay, cases=cases)
    with pytest.raises(CannotJudge, match=reason):
        finding_reproducer(TORCH, changed(run32, dtype=dtype, replay=replay).info, finding)


def test_a_precision_selects_its_own_checks():
    flags = ("-m", "torch_aot", "-k", "smoke", "--precision", "bfloat16", "--collect-only", "-q")
    found = [x.partition("::test_")[2] for x in conformance("test", *flags).stdout.splitlines()]
    checks = ("precision", "replay", "graph", "modes", "resume", "pin")
    assert list(filter(None, found)) == [f"{x}[torch_aot-smoke-bfloat16]" for x in checks]


@pytest.mark.parametrize("flag", ["--ranks=2", "--precision=bfloat16", "--channels-last"])
def test_a_users_model_takes_no_axis(flag):
    models = ("--model", "a:b", "--against", "torch_dynamic", "--against-model", "a:b")
    result = conformance("diagnose", "smoke", "--target", "torch_dynamic", *models, flag)
    assert result.returncode == 2
    assert (
        "--model takes whole batches" in result.stderr or "is for built-in models" in result.stderr
    )


@pytest.mark.slow
def test_a_vendors_device_reaches_the_framework_which_may_refuse_it():
    result = conformance("doctor", "--device", "npu:1", "--json")
    reasons = {x["target"]: x.get("reason") for x in json.loads(result.stdout)["targets"]}
    for framework in ("torch", "paddle", "oneflow"):
        python_for(framework)
        assert reasons[f"{framework}_dynamic"].startswith("--device npu:1: ")
        assert "its plugin" in reasons[f"{framework}_dynamic"]


def test_the_driver_counts_as_a_library(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    shell_script(tmp_path / "nvidia-smi", "echo 570.124.06; echo 570.124.06")
    assert describe_driver("cuda:1") == {"driver": "570.124.06"}
    assert describe_driver("cpu") == {}
    shell_script(tmp_path / "nvidia-smi", "echo no devices were found; exit 6")
    assert describe_driver("cuda") == {"driver": "unknown"}


def test_the_matrix_has_a_row_for_each_version_and_axis(tmp_path):
    def result(check, version, status="ok", dtype="float32", **more):
        return Result("paddle_static", "smoke", check, dtype, status, version=version, **more)

    for name, results in {
        "old": [result("replay", "paddle 2"), result("pin", "", "skipped")],
        "new": [
            result("pin", "paddle 3", text="moved, still conforms (paddle 2 -> 3): 3 losses"),
            result("replay", "paddle 3", dtype="bfloat16", axes="2 ranks"),
        ],
        "bad": [result("pin", "paddle 4", "differs", text="no longer conforms (paddle 2 -> 4)")],
    }.items():
        Outputs(html=tmp_path / f"{name}.html").write(results, name)
    lines = conformance("report", tmp_path).stdout.splitlines()[2:]
    assert [" ".join(line.split()[1:]) for line in lines] == [
        "paddle 2 smoke ok skipped",
        "paddle 3 smoke, bfloat16, 2 ranks ok",
        "paddle 3 smoke moved, still conforms",
        "paddle 4 smoke no longer conforms",
    ]
