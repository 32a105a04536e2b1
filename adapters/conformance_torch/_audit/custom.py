"""One call of a custom function or operator, which may hold a kernel that no mode can see.

Its inner calls are judged one by one, and taped. If they account for its results, that tape is what
it means. If not, it means the user's reference, or a formula that its results fit.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from conformance import Kernel, Observed
from conformance_torch._audit import attention, internals
from conformance_torch._audit.alone import Table, flat
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.gradients import edges_of
from conformance_torch._audit.repeater import Repeater, slots_in
from conformance_torch._audit.reruns import Reruns
from conformance_torch._audit.resident import held
from conformance_torch._audit.runners import Runner
from conformance_torch._audit.tape import Tape
from conformance_torch._audit.tensors import (
    Noise,
    as_given,
    autocast_now,
    coarsest,
    coarsest_around,
    dtype_of,
    is_dense,
    is_plain,
    nearby,
    raised,
    unseen,
)
from conformance_torch._audit.writes import Scope

_REFERENCE = "its reference"
_WRAPPER = "GeneratedBackwardFor_"
"""Of the function that gives a custom operator its backward."""


class CustomCall:
    def __init__(
        self, calls: Calls, name: str, user: Repeater, tensors: list[Any], tracked: bool
    ) -> None:
        self._calls, self._name, self._user, self._tracked = calls, name, user, tracked
        self._tensors = tensors
        self._scope, self._tape = Scope(), Tape(honours_detach=False)
        self.code: Callable[[], str | None] = lambda: None
        self.defaults: Table = {}
        """Of the arguments that were left out."""

    def observe(self, run: Callable[[], Any]) -> Any:
        calls, tensors, here = self._calls, self._tensors, self._calls.here
        edges, versions = edges_of(tensors), [internals.version_of(x) for x in tensors]
        calls.notice(tensors, f"an input of {self._name}")
        with unseen():
            calls.writes.preserve(tensors)
            self._user.remember(tensors)
            self._autocast = autocast_now(tensors[0].device.type)
            self._unstrided = _unstrided(tensors)
            outer = [(x, x.read(tensors), len(x.entries)) for x in here.tapes]
            self._tape.start(tensors)
        result = self._taped(run)
        if not all(map(is_plain, flat(result))):
            self._pass_up()
            return result
        with unseen():
            dirty = [i for i, x in enumerate(tensors) if internals.version_of(x) != versions[i]]
            self._written = sorted({*self._user.declared, *dirty})
            outputs = self._user.outputs(result, tensors)
            changed = calls.writes.changed([*tensors, *outputs])
            self._scope.is_opaque |= bool(changed)
            self._tape.end(outputs)
            observed = self._observed(outputs)
            self._doubt_overwritten(changed, outputs)
            for tape, read, length in outer:
                self._add_to(tape, read, length, outputs)
            reruns = self._reruns(observed)
        self._tensors, self._unstrided = [], []
        if self._scope.communicates and (self._tape.is_chained or not self._is_known):
            if self._tracked:
                calls.auditor.unrepeatable("backward", self._name, observed.site)
            observed.release()
        if self._tracked and not any(internals.is_view(tensors[i]) for i in self._written):
            follow = partial(calls.follow, reruns, edges, outputs, sys.maxsize)
            follow() if self._user.owner else calls.when_linked(outputs, follow)
        return result

    def _taped(self, run: Callable[[], Any]) -> Any:
        """A compiled graph's tape takes a call with a backward of its own as one entry."""
        here = self._calls.here
        before = here.tapes
        here.tapes = [self._tape, *(x for x in before if not (x.honours_detach and self._tracked))]
        here.scopes.append(self._scope)
        try:
            return run()
        finally:
            here.tapes = before
            here.scopes.remove(self._scope)

    def _pass_up(self) -> None:
        """Its result is a subclass of Tensor, of which only the parts' calls were seen."""
        for outer in self._calls.here.scopes[-1:]:
            outer.is_opaque |= self._scope.is_opaque
            outer.has_kernel |= self._scope.has_kernel
        if self._tracked or (self._scope.is_opaque and not self._calls.here.scopes):
            self._calls.auditor.unjudged("", self._name, "gives a kind of tensor that is not known")

    def _observed(self, outputs: list[Any]) -> Observed:
        calls, scope = self._calls, self._scope
        inner = scope.inner[0] if self._name.startswith(_WRAPPER) and scope.inner else None
        self._name = inner.operator if inner else self._name
        dtypes = {*self._tape.dtypes, *map(dtype_of, (*self._tensors, *outputs))}
        if scope.uses_tf32:
            dtypes.add("tf32")
        self._dtype, self._count, self._meant = (
            coarsest_around(dtypes),
            len(outputs),
            self._tape.replay,
        )
        observed = Observed(
            operator=self._name,
            kind="function",
            inputs=self._user.inputs,
            names=inner.names
            if inner
            else [self._user.name_of(i) for i in range(len(self._user.inputs))],
            dtype=self._dtype,
            run=_unknown,
            site=calls.auditor.site(),
        )
        if self._tape.has_strangers and not (scope.is_opaque or scope.communicates):
            scope.is_opaque = not self._user.is_taped(self._tape, self._user.function, self._dtype)
        # A kernel that was launched on an empty grid leaves no other trace.
        if self._tracked and not scope.communicates and any(x.numel() for x in outputs):
            scope.is_opaque |= self._tape.ignores_its_inputs()
        is_known = self._find_meaning(observed, outputs, inner)
        if is_known:
            runner = Runner(self._meant, self._user.layouts)
            observed.run, observed.run_nearby = runner.on_host, runner.nearby
        # One number is too little to tell one loss from all others.
        is_guess = bool(scope.is_opaque) and all(x.numel() == 1 for x in outputs[: self._count])
        if scope.communicates:
            observed.probes = []
        elif not is_known or (is_guess and observed.meaning != _REFERENCE):
            observed.probes = [(partial(self._user.probe, None), self._own_dtype())]
        elif not (observed.meaning or scope.has_kernel):
            wider = ["float64", "float32"][: 1 + self._own_dtype().endswith("16")]
            observed.probes = [(partial(self._user.probe, x), x) for x in wider]
            observed.probes += [(partial(self._user.probe, None), self._own_dtype())]
            # Where it rounds to float8, only its tape is smooth enough.
            if any("float8" in x for x in self._tape.dtypes):
                observed.probes = [(observed.run, "float64")]
        for outer in calls.here.scopes[-1:]:
            outer.inner.append(observed)
            outer.is_opaque |= not is_known
            outer.has_kernel |= scope.is_opaque or scope.has_kernel
        self._is_known = is_known
        return observed

    def _find_meaning(self, observed: Observed, outputs: list[Any], inner: Observed | None) -> bool:
        """Returns whether it has one. Unless that is its tape, its forward is judged here.

        `inner` is the operator to which it only gives a backward.
        """
        calls, auditor, scopes = self._calls, self._calls.auditor, self._calls.here.scopes
        reference = None if inner else auditor.reference(self._name)
        if not reference and not self._scope.is_opaque:
            observed.meaning = inner.meaning if inner else ""
            return True
        if self._scope.communicates:
            auditor.unrepeatable("", self._name, observed.site)
            return False
        if reference:
            try:
                self._take_reference(reference, outputs)
            except Exception as error:
                auditor.unrecognised(self._name, observed.site, error)
                return False
            observed.meaning = _REFERENCE
        elif scopes and not scopes[-1].is_forward and not self._tracked:
            return False
        elif meaning := None if inner else self._recognised(outputs):
            observed.meaning, observed.slip = meaning.name, meaning.slip
        else:
            if not scopes:
                auditor.unrecognised(self._name, observed.site)
            return False
        runner = Runner(self._meant, self._user.layouts)
        forward = replace(observed, run=runner.on_host, run_nearby=runner.nearby)
        found = [held(x, copy=True) for x in outputs[: self._count]]
        calls.tell(partial(auditor.forward, forward, found))
        why = f"has an output that {observed.meaning} does not give, and the script uses it"
        calls.writes.doubt(outputs[self._count :], self._name, why, is_fault=False)
        return True

    def _take_reference(self, reference: Callable[..., Any], outputs: list[Any]) -> None:
        """It runs once in the script's dtypes. Its tape then gives float64, despite any cast."""
        calls, here, tape, scope = self._calls, self._calls.here, Tape(True), Scope()
        twins = [
            as_given(*pair)
            for pair in zip(self._user.wide_inputs(), self._user.layouts, strict=True)
        ]
        tape.start(twins)
        before, (here.tapes, here.scopes) = (here.tapes, here.scopes), ([tape], [scope])
        try:
            with calls.aside(), self._user.same_state(), torch.enable_grad(), calls:
                results = self._user.outputs(self._user.call(reference, twins), twins)
        finally:
            here.tapes, here.scopes = before
        if calls.writes.changed(results) or scope.is_opaque or scope.has_kernel:
            raise ValueError("it calls a custom kernel itself. Write it in plain operators")
        results = results[: len(outputs)]
        shapes = [[tuple(x.shape) for x in own] for own in (results, outputs)]
        if not results or shapes[0] != shapes[1][: len(results)]:
            raise ValueError("it gives the shapes {}, and the kernel {}".format(*shapes))
        tape.end(results)
        if tape.has_strangers and not self._user.is_taped(tape, reference, self._dtype):
            raise ValueError("it computes outside PyTorch. Write it in plain operators")
        self._meant, self._count = tape.replay, len(results)

    def _recognised(self, outputs: list[Any]) -> Any:
        slots = [x for own in self._user.by_name.values() for x in slots_in(own)]
        with self._calls.aside(), nearby(), torch.no_grad():
            inputs = self._user.wide_inputs()
            unstrided = zip(self._unstrided, inputs, strict=False)
            kernel = Kernel(
                name=self._name,
                dtype=self._dtype,
                inputs=inputs,
                operands=[x.number for x in slots],
                settings={k: x for k, x in self._user.by_name.items() if not slots_in(x)}
                | self.defaults,
                outputs=[raised(x.detach()) for x in outputs],
                again=self._user.again,
                written=self._user.declared,
                unstrided=[own if x is None else raised(x) for x, own in unstrided],
                attention=attention.of_kernels,
            )
            if meaning := self._calls.auditor.recognise(kernel):
                self._meant = partial(_by_formula, meaning.function)
                self._count = meaning.outputs
        return meaning

    def _doubt_overwritten(self, changed: list[Any], outputs: list[Any]) -> None:
        """An input that it used as room for something else must not be read again."""
        returned = [x.untyped_storage() for x in outputs if is_dense(x)]
        for i, x in enumerate(self._tensors):
            if any(x is y for y in changed) and all(x.untyped_storage() is not y for y in returned):
                name = self._user.name_of(i)
                why = f"overwrites its {name} unseen, and the script reads that later"
                is_fault = x.grad_fn is not None and i not in self._written
                self._calls.writes.doubt([x], self._name, why, is_fault)

    def _add_to(self, tape: Tape, read: list[int], length: int, outputs: list[Any]) -> None:
        """The tape of a function or a compiled graph around it."""
        if tape.honours_detach and self._tracked:
            tape.add(self._user.as_given, read, outputs, rounds=True)
        elif self._is_known and self._meant != self._tape.replay:
            del tape.entries[length:]
            meant, rest = self._meant, tape.keep(outputs[self._count :])
            count, is_on = len(read), torch.is_grad_enabled

            def apply(x: list[Any]) -> list[Any]:
                return [*meant(x[:count], Noise(0, 0), is_on()), *x[count:]]

            tape.add(apply, read + rest, outputs, rounds=True)
        elif not self._is_known:
            del tape.entries[length:]
            tape.add(
                _unknown if self._scope.communicates else self._user.as_given,
                read,
                outputs,
                rounds=True,
            )

    def _reruns(self, observed: Observed) -> Reruns:
        call: Table = {"function": "", "named": self._user.named, "arguments": self._user.arguments}
        call |= {"inputs": self._user.layouts, "written": self._written, **self._autocast}
        has_kernel = self._scope.is_opaque or self._scope.has_kernel
        observed.alone = reruns = Reruns(
            observed,
            self._user.function,
            call,
            self._user.state,
            self.code,
            keeps_strides=has_kernel,
        )
        reruns.remember(self._tensors)
        reruns.communicates = self._scope.communicates
        return reruns

    def _own_dtype(self) -> str:
        dtypes = [x["dtype"] for x in self._user.layouts]
        return coarsest([*dtypes, "tf32"] if self._scope.uses_tf32 else dtypes)


def _unknown(*_: Any, **__: Any) -> Any:
    raise NotImplementedError("its meaning is not known")


def _by_formula(function: Any, tensors: list[Any], _: Noise, __: bool) -> list[Any]:
    return list(function(tensors))


def _unstrided(tensors: list[Any]) -> list[Any]:
    """Each as it is read without its strides, or None if that makes no difference."""
    found = [None] * len(tensors)
    for i, x in enumerate(tensors):
        if is_dense(x) and not x.is_contiguous():
            with suppress(RuntimeError):  # Its storage is too short for that.
                found[i] = x.detach().as_strided([x.numel()], [1]).reshape(x.shape).clone()
    return found if any(x is not None for x in found) else []
