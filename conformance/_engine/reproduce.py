"""Turns a layer or an update that replay found wrong into a call of an adapter's operator."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from conformance._core.axes import MIXED
from conformance._core.errors import CannotJudge
from conformance._core.expectation import Expectation
from conformance._core.verdict import Finding
from conformance._io.reproducers.folder import Reproducer
from conformance._io.runs.run import Run
from conformance._io.targets import KnownTarget
from conformance._spec.operators import all_operators
from conformance._worker.replay.isolate import case_key

Table = dict[str, Any]

_RUNNING = ("running_mean", "running_var")
# For each of the network's operators: the operator test's name, and its names for the arguments.
_LAYERS = {
    "Conv": ("conv2d", ("x", "weight")),
    "BatchNorm": ("batch_norm", ("x", "weight", "bias")),
    "FrozenBatchNorm": ("batch_norm", ("x", "weight", "bias", *_RUNNING)),
    "ReLU": ("relu", ("x",)),
    "Add": ("add", ("x", "other")),
    "MaxPool": ("max_pool", ("x",)),
    "GlobalAveragePool": ("adaptive_avg_pool", ("x",)),
    "Linear": ("linear", ("x", "weight", "bias")),
    "CrossEntropy": ("cross_entropy", ("x", "labels")),
}


def finding_reproducer(target: KnownTarget, run: Run, finding: Finding) -> Reproducer:
    info, key = run.info, case_key(finding.phase, finding.where)
    if info.replay is None or key not in info.replay.cases:
        raise CannotJudge(f"the difference at {finding.where} is not one operator's result.")
    if info.dtype in MIXED:
        raise CannotJudge(f"an operator cannot be run alone as it ran under {info.dtype}.")
    if info.replay.cases[key]["operator"] == "ShardedBatchNorm":
        raise CannotJudge(f"{finding.where} is the work of several calls, one for each shard.")
    title = (
        f"{target.name} {info.versions[target.adapter.name]}, {info.dtype}: {finding.where}, "
        f"{finding.phase}, at step {finding.step} of {info.recipe}"
    )
    prefix = f"{key}/"
    tensors = {k.removeprefix(prefix): x for k, x in run.tensors.items() if k.startswith(prefix)}
    where = {"mode": target.spec.mode, "device": info.device}
    found = translate(title, where, info.dtype, info.replay.cases[key], tensors)
    if "layout" in info.platform and "layout" in found.call["options"]:
        found.call["options"]["layout"] = "nhwc"
    return found


def translate(
    title: str, where: Table, dtype: str, case: Table, tensors: Mapping[str, Any]
) -> Reproducer:
    arrays = [tensors[name] for name in case["arguments"]]
    arrays = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    value, allowed = np.broadcast_arrays(tensors["expected"], tensors["allowed"])
    call, inputs, expected = (_update if case["method"] == "apply" else _layer)(
        case, arrays, Expectation(value, allowed)
    )
    simplest = all_operators()[call["operator"]].simplest
    call["options"] = {**simplest, **call["options"], "dtype": dtype}
    return Reproducer(title, {"gradients": [], "buffers": []} | where | call, inputs, expected)


def _layer(case: Table, arrays: list[Any], expected: Expectation) -> tuple[Table, Table, Table]:
    (name, names), method = _LAYERS[case["operator"]], case["method"]
    result = "y"
    if method == "track":
        names, result = ("x", *_RUNNING), _RUNNING[case["index"]]
    elif method == "backward":
        names, result = ("dy", *names), f"d{names[case['index']]}"
    inputs = dict(zip(names, arrays, strict=True))
    square = ("kernel", "stride", "padding")
    options = {k: [x, x] if k in square else x for k, x in case["settings"].items()}
    if name == "batch_norm":
        options["training"] = case["operator"] == "BatchNorm"
        spare = np.ones(inputs["x"].shape[1])
        inputs = dict.fromkeys(("weight", "bias", *_RUNNING), spare) | inputs
    elif name == "linear":
        inputs["x"] = inputs["x"].reshape(len(inputs["x"]), -1)
        if result == "dx":
            expected = Expectation(*(x.reshape(inputs["x"].shape) for x in expected))
    operator = all_operators()[name]
    gradients = [x for x in operator.differentiable if x in inputs and method == "backward"]
    call = {"operator": name, "options": options, "gradients": gradients}
    return call | {"buffers": operator.buffers}, inputs, {result: expected}


def _update(case: Table, arrays: list[Any], expected: Expectation) -> tuple[Table, Table, Table]:
    """Idle steps bring the optimizer's count up. Then the recorded state replaces its own."""
    options, (weight, gradient, *state) = dict(case["settings"]), arrays
    name, parts = "sgd", ["weight", "velocity"]
    if "beta1" in options:
        name, parts = "adamw" if options["decoupled"] else "adam", ["weight", "mean", "square"]
        options["betas"] = [options["beta1"], options["beta2"]]
    options["steps"] = case["count"] + 1
    gradients = np.zeros((options["steps"], *gradient.shape))
    gradients[-1] = gradient
    held = [f"held_{part}" for part in parts[: len(expected.value)]]
    inputs = {"weight": weight, "weight_gradients": gradients}
    inputs |= dict(zip(held, (weight, *state), strict=False))
    results = {x: Expectation(*row) for x, *row in zip(held, *expected, strict=True)}
    return {"operator": name, "options": options}, inputs, results
