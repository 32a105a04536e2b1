"""What a custom function's forward means, which may hold a kernel that no call shows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from conformance._audit.worker.functions.graphs import Recording
from conformance._audit.worker.functions.invocation import (
    Invocation,
    Slot,
    evaluate,
    random_state,
    wide_form,
)
from conformance._audit.worker.kernels.references import REFERENCE
from conformance._core.audit import Observed, Tensors
from conformance._core.coverage import sharp_error
from conformance._core.kernel import Kernel


@dataclass(frozen=True)
class CustomCall:
    follower: Any
    call: Invocation
    parameters: Sequence[str]
    inputs: list[Any]
    outputs: list[Any]

    def give_meaning(self, observed: Observed) -> list[Any]:
        """Returns the outputs that are still to be judged. The others are None."""
        auditor, name = self.follower.auditor, self.call.operator
        reference, count = auditor.reference(name), 0
        if not reference and self._is_recorded(self.call.function, False):
            return [None] * len(self.outputs)
        observed.probes = [(self.call.again, self.call.dtype)]
        if reference:
            try:
                observed.run, count = self._reference(reference)
                observed.meaning, observed.probes = REFERENCE, ()
            except Exception as error:
                auditor.unrecognised(name, error=error)
        elif meaning := self._recognised():
            observed.run, count = partial(self._by_formula, meaning.function), meaning.outputs
            observed.meaning, observed.slip = meaning.name, meaning.slip
            # One number is too little to tell one loss from all others.
            observed.probes = () if self.outputs[0].size > 1 else observed.probes
        else:
            auditor.unrecognised(name)
        if 0 < count < len(self.outputs):
            auditor.unjudged("", name, f"has an output that {observed.meaning} does not give")
        return [x if i < count else None for i, x in enumerate(self.outputs)]

    def _reference(self, reference: Callable[..., Any]) -> tuple[Callable[..., Tensors], int]:
        run, _ = self._recorded(reference, True)
        shapes = [[x.shape for x in own] for own in (run(self.inputs), self.outputs)]
        if not shapes[0] or shapes[0] != shapes[1][: len(shapes[0])]:
            raise ValueError("it gives the shapes {}, and the kernel {}".format(*shapes))
        if not self._is_recorded(reference, True):
            raise ValueError("it computes outside the framework. Write it in plain operators")

        def either(*args: Any, narrow: bool = False) -> Tensors:
            plain = partial(replace(self.call, function=reference).apply, exact=False)
            return self._by_formula(plain, *args, narrow=True) if narrow else run(*args)

        return either, len(shapes[0])

    def _recorded(self, function: Any, trained: bool) -> tuple[Callable[..., Tensors], Recording]:
        """Its calls, as `Observed.run` has them."""
        follower, kit, call = self.follower, self.follower.kit, replace(self.call)
        recording = Recording(kit, follower.gradients)
        with follower.auditor.paused(), self._same_draws(), kit.modes(trained, call.autocast):
            try:
                with follower.inside():
                    pairs = zip(self.inputs, call.forms, strict=True)
                    twins = [kit.make(x, *form[:3], trained and form[3]) for x, form in pairs]
                    args, kwargs = call.arguments(recording.stand_ins(call, twins))
                follower.recording = recording
                result = function(*args, **kwargs)
                with follower.inside():
                    count = len(recording.finish(result, [], []))
            finally:
                follower.recording = None

        def run(inputs: Tensors, gradients: Any = None, *rest: Any, **noise: Any) -> Tensors:
            own = [*inputs, *recording.arrays[len(inputs) :]]
            with follower.inside():
                return recording.run(own, gradients and gradients[:count], *rest, **noise)

        return run, recording

    def _is_recorded(self, function: Any, trained: bool) -> bool:
        """Whether its calls account for its results: here, and on other values if it has constants
        that may have come from its inputs by way of NumPy."""
        call, random = replace(self.call, function=function), np.random.default_rng(0)
        if any(x is None for x in self.outputs):
            return True
        with suppress(Exception):
            run, recording = self._recorded(function, trained)
            if trained and any("." not in step.call.operator for step in recording.steps):
                return False  # A reference must not call a custom function.
            constants = [x for x, _ in recording.constants.values()]
            constants += recording.arrays[len(self.inputs) :]
            if not any(x.dtype.kind == "f" for x in constants):
                return True
            moved = [
                x * random.uniform(0.5, 1, x.shape) if x.dtype.kind == "f" else x
                for x in self.inputs
            ]
            with self.follower.inside():
                pairs = zip(call.again(moved), run(moved), strict=False)
            limit = sharp_error(call.dtype)
            finite = (map(np.nan_to_num, pair) for pair in pairs)
            return all(np.linalg.norm(x * 1.0 - y) <= limit * np.linalg.norm(y) for x, y in finite)
        return False

    def _same_draws(self) -> Any:
        kit = self.follower.kit
        return random_state(kit, self.call.random[0] if self.call.random else kit.random_state())

    def _recognised(self) -> Any:
        kit, call, (args, kwargs) = self.follower.kit, self.call, self.call.template
        device = call.device

        def wide(arrays: Tensors) -> list[Any]:
            own = ("float64" if x.dtype.kind == "f" else x.dtype.name for x in arrays)
            return [kit.make(*pair, device, None, False) for pair in zip(arrays, own, strict=True)]

        def again(tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            pairs = zip(tensors, call.forms, strict=True)
            taken = [kit.read(kit.make(kit.read(x), *form[:3], False)) for x, form in pairs]
            return wide(taken), wide(call.again(taken))

        named = dict(zip(self.parameters, args, strict=False)) | kwargs
        with self.follower.inside(), self.follower.auditor.paused(), kit.modes(False, None):
            kernel = Kernel(
                name=call.operator,
                dtype=call.dtype,
                inputs=wide(self.inputs),
                operands=range(len(self.inputs)),
                settings={k: x for k, x in named.items() if not isinstance(x, Slot)},
                outputs=wide(self.outputs),
                again=again,
            )
            return self.follower.auditor.recognise(kernel)

    def _by_formula(
        self,
        function: Any,
        inputs: Tensors,
        gradients: Any = None,
        wanted: Any = (),
        *,
        narrow: bool = False,
    ) -> Tensors:
        kit, forms = self.follower.kit, [wide_form(x, "cpu", narrow) for x in self.call.forms]

        def padded(tensors: list[Any]) -> list[Any]:
            outputs = function(tensors)
            return [*outputs, *(outputs[0].detach() for _ in self.outputs[len(outputs) :])]

        with self.follower.inside(), kit.modes(gradients is not None, None):
            return evaluate(kit, padded, inputs, forms, (), gradients, wanted)
