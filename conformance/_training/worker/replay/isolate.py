"""Cuts a wrong tensor's operator call out of the network, as an adapter's operators take it."""

import numpy as np

from conformance._core.arrays import wide
from conformance._core.contract import Arrays
from conformance._core.expectation import Expectation
from conformance._runtime.worker.service import Job
from conformance._spec.call import Call, TensorCheck
from conformance._spec.operator_spec import OperatorSpec
from conformance._spec.operators import all_operators, spec_of
from conformance._spec.optimizers.equations import Adam
from conformance._spec.windows import pair


def case_key(phase: str, where: str) -> str:
    return f"{phase}:{where}"


def isolate(checks: list[TensorCheck]) -> dict[str, Job]:
    """For each, the `call`, its `inputs` and what is `expected`; or why it cannot be cut out."""
    cases = {}
    for check in checks:
        if call := check.call:
            expected = Expectation(*np.broadcast_arrays(check.expected, check.allowed))
            cut = _update if call.method == "apply" else _layer
            cases[case_key(check.phase, check.where)] = cut(call, expected)
    return cases


def _layer(call: Call, expected: Expectation) -> Job:
    operator, spec = call.operator, spec_of(call.operator)
    if spec is None or operator.unsharded() != operator:
        return {"obstacle": "is the work of several calls, one for each shard"}
    names, result, index = operator.arguments, "y", call.index or 0
    if call.method == "track":
        names, result = ("x", *spec.buffers), spec.buffers[index]
    elif call.method == "backward":
        names, result = ("dy", *names), f"d{names[index]}"
    inputs = operator.standalone(dict(zip(names, map(wide, call.arguments.values()), strict=False)))
    if call.method == "backward":
        expected = Expectation(*(x.reshape(inputs[result[1:]].shape) for x in expected))
    options = {k: x for k, x in vars(operator).items() if k in spec.options}
    options |= {k: pair(x) for k, x in options.items() if isinstance(spec.simplest[k], tuple)}
    options |= {name: name in operator.conventions for name in spec.conventions}
    gradients = [x for x in spec.differentiable if x in inputs and call.method == "backward"]
    return _case(spec, options, gradients, inputs, {result: expected})


def _update(call: Call, expected: Expectation) -> Job:
    """Idle steps bring the optimizer's count up. Then the recorded state replaces its own."""
    update, (weight, gradient, *state) = call.operator, map(wide, call.arguments.values())
    name, options = "sgd", vars(update.optimizer) | {"steps": update.count + 1}
    if isinstance(adam := update.optimizer, Adam):
        name, options["betas"] = "adamw" if adam.decoupled else "adam", [adam.beta1, adam.beta2]
    gradients = np.zeros((options["steps"], *gradient.shape))
    gradients[-1] = gradient
    held = [f"held_{part}" for part in ("weight", *update.kept)]
    inputs = {"weight": weight, "weight_gradients": gradients}
    inputs |= dict(zip(held, (weight, *state), strict=False))
    results = {x: Expectation(*row) for x, *row in zip(held, *expected, strict=True)}
    return _case(all_operators()[name], options, [], inputs, results)


def _case(
    spec: OperatorSpec, options: Job, gradients: list[str], inputs: Arrays, expected: Job
) -> Job:
    call = {"operator": spec.name, "options": spec.simplest | options, "gradients": gradients}
    return {"call": call | {"buffers": spec.buffers}, "inputs": inputs, "expected": expected}
