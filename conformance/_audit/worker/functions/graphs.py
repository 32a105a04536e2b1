"""What a compiled region's code means: the calls of an eager run of it, to replay in float64."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance._audit.worker.functions.gradients import Gradients, Link
from conformance._audit.worker.functions.invocation import (
    Invocation,
    coarsest,
    differentiate,
    evaluate,
    same,
    tensors_in,
    wide_form,
)
from conformance._audit.worker.functions.kit import Form, Kit
from conformance._core.audit import Tensors
from conformance._judge.rounding import unit_of


@dataclass
class Step:
    call: Invocation
    inputs: list[int]
    outputs: list[int]
    views: list[bool]
    is_constant: bool
    """Its results are no function of its inputs."""
    is_nested: bool
    """It returns a list."""


class Recording:
    """The eager run gets a copy of each tensor from outside, so that it changes none of them.

    Its calls are judged like any others, since compiled code may share a kernel's mistake.
    """

    def __init__(self, kit: Kit, gradients: Gradients) -> None:
        self._kit, self._gradients, self.steps = kit, gradients, list[Step]()
        self.tensors: list[Any] = []
        """The inputs, in order of first use."""
        self.arrays: list[Any] = []
        self.written: list[int] = []
        self.refusal = ""
        """Why it cannot be replayed."""
        self._own: dict[int, tuple[Any, Any]] = {}
        """By the id of a tensor that the code holds: it, and the one that stands in for it."""
        self.forms: list[Form] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.constants: dict[int, tuple[Any, Form]] = {}
        """These three, and the steps, know a tensor by the id that it had in the eager run."""
        self._leaves: list[Any] = []
        self._results: list[Any] = []

    def _inner(self, tensor: Any) -> Any:
        if id(tensor) not in self._own:
            array, form = self._kit.read(tensor), self._kit.form(tensor)
            if array is None:
                raise ValueError("it reads a tensor that is not dense")
            self._leaves.append(self._kit.make(array, form[0], form[1], None, form[3]))
            self._gradients.link(Link(None, [], []), [copy := self._leaves[-1].clone()])
            self._own |= {id(tensor): (tensor, copy), id(copy): (copy, copy)}
            self.tensors.append(tensor)
            self.arrays.append(array)
        return self._own[id(tensor)][1]

    def stand_ins(self, call: Invocation, tensors: list[Any]) -> list[Any]:
        inner = [self._inner(x) for x in tensors]
        call.forms = [self._kit.form(x) for x in inner]
        return inner

    def add(self, call: Invocation, inner: list[Any], result: Any) -> None:
        kit, outputs = self._kit, call.outputs(result, inner)
        if call.stateful and outputs:
            self.refusal = f"passes a {call.stateful} to {call.operator}"
        if drawn := not inner or call.traits.draws:
            self.constants |= {id(y): (kit.read(y), kit.form(y)) for y in outputs}
        views = [any(kit.shares_memory(x, y) for x in inner) for y in outputs]
        self._own |= {id(y): (y, y) for y in outputs}
        if outputs:
            keys = [*map(id, inner)], [*map(id, outputs)]
            self.steps.append(Step(call, *keys, views, drawn, isinstance(result, list | tuple)))

    def finish(self, result: Any, arguments: list[Any], state: list[Any]) -> list[Any]:
        """Returns its outputs. Of the inputs, only `arguments` and `state` outlive the call."""
        outputs = [self._inner(y) for y in tensors_in(self._kit, result)]
        lasting, passed = {*map(id, state)}, {*map(id, arguments)}
        for i, x in enumerate(self.tensors):
            changed = not same(self._kit.read(self._inner(x)), self.arrays[i])
            if (changed and id(x) in lasting) or id(x) in passed:
                self.written.append(i)
        self._results = outputs + [self._inner(self.tensors[i]) for i in self.written]
        self.outputs = [*map(id, self._results)]
        self.inputs = [id(self._inner(x)) for x in self.tensors]
        self.forms = [self._kit.form(x) for x in self.tensors]
        self._own = {}
        return outputs

    def backward(self, given: Tensors) -> Tensors:
        """The eager run's own pass. If it raises, so does the replay, and the coverage tells."""
        results, self._results = self._results, []
        with suppress(Exception), self._gradients.backward(results, False, False) as judge:
            found = differentiate(self._kit, results, given, self._leaves, range(len(self._leaves)))
            with self._gradients.unseen():
                judge()
            return found
        return ()

    @property
    def dtype(self) -> str:
        return coarsest([x.call.dtype for x in self.steps])

    def run(
        self,
        inputs: Tensors,
        gradients: Any = None,
        wanted: Sequence[int] = (),
        noise: float = 0.0,
        seed: int = 0,
    ) -> Tensors:
        random = np.random.default_rng(seed)
        device = "" if any(x.call.random for x in self.steps) else "cpu"

        def error(y: Any, call: Invocation) -> Any:
            share = noise * unit_of(call.dtype or self.dtype) * random.uniform(-1, 1, [*y.shape])
            return self._kit.make(np.asarray(share), *self._kit.form(y)[:2], None, False)

        def rounded(y: Any, call: Invocation, x: Any) -> Any:
            if not noise or self._kit.form(y)[0] != "float64":
                return y
            # A gradient such as dy (1 - y^2) is only as exact as its terms, however small it is.
            is_custom = "." not in call.operator
            if self._kit.is_trained(x) and (call.traits.saturates or is_custom):
                y = y + _gradient_error(call.operator, (x - x.detach()) * error(x, call), y)
            return y * (1 + error(y, call))

        with self._kit.modes(gradients is not None, None):
            replay = partial(self._replay, rounded, device, gradients is not None)
            forms, every = [wide_form(x, device) for x in self.forms], range(len(inputs))
            return evaluate(self._kit, replay, inputs, forms, every, gradients, wanted)

    def _replay(
        self, rounded: Callable[..., Any], device: str, records: bool, inputs: list[Any]
    ) -> list[Any]:
        kit, values = self._kit, dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            call, own = step.call, [values[i] for i in step.inputs]
            if step.is_constant:
                constants = map(self.constants.__getitem__, step.outputs)
                outputs = [
                    kit.make(x, *wide_form(form, device)[:3], False) for x, form in constants
                ]
            else:
                with kit.modes(records and call.records, None):
                    outputs = call.apply(own, True)
            for key, y, is_view in zip(step.outputs, outputs, step.views, strict=True):
                # A new tensor in a view's place would not see later writes to its base.
                if not is_view and not step.is_constant:
                    dtype = kit.form(y)[0]
                    y = y if wide_form(kit.form(y))[0] == dtype else y.double()
                    y = rounded(y, call, own[0])
                values[key] = y
        return [values[i] for i in self.outputs]


def _gradient_error(operator: str, zeros: Any, y: Any) -> Any:
    """`zeros` has the input's shape, and a rounding error for its slope."""
    if zeros.shape == y.shape:
        return zeros * y.detach() if operator.endswith(".softmax") else zeros
    if "cross_entropy" in operator:  # One rounding in each row.
        return zeros.mean() * math.sqrt(zeros.shape[-1])
    return 0.0
