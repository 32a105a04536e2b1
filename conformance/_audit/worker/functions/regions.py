"""Calls that run the script's own code: custom functions, checkpoints and compiled graphs."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np

from conformance._audit.worker.functions.gradients import Link
from conformance._audit.worker.functions.graphs import Recording
from conformance._audit.worker.functions.invocation import (
    Invocation,
    coarsest,
    differentiate,
    evaluate,
    random_state,
    same,
    tensors_in,
)
from conformance._audit.worker.functions.kernels import CustomCall
from conformance._audit.worker.functions.kit import Region
from conformance._audit.worker.functions.meanings import DRAWN_ONCE
from conformance._audit.worker.functions.reproducers import (
    can_be_written,
    code_of_region,
    defined,
    reproducer,
)
from conformance._core.audit import Observed, Rerun, Tensors
from conformance._judge.rounding import quick

_NOT_AS_EAGER = "the same code gives another result in eager mode"


def function(follower: Any, kind: Any, apply: Any, args: Any, kwargs: Any) -> Any:
    """Its inner calls are judged one by one, and its backward against finite differences.

    `apply` takes the class and its arguments.
    """
    kit, auditor, returned = follower.kit, follower.auditor, list[Any]()

    def again(*args: Any, **kwargs: Any) -> Any:
        with auditor.unchanged(kind, args, kwargs):
            return apply(kind, *args, **kwargs)

    def noting(run: Any, *args: Any) -> Any:
        result = run(*args)
        flat = result if isinstance(result, tuple | list) else [result]
        flat = [x for own in flat for x in (own if isinstance(own, tuple | list) else [own])]
        returned[:] = [kit.read(x) if isinstance(x, kit.tensor_type) else None for x in flat]
        return result

    if not follower.is_outermost:
        return apply(kind, *args, **kwargs)
    call = Invocation(kit, kind.__name__, again)
    tensors = call.take(args, kwargs)
    if recording := follower.recording:
        call.stateful = ""
        with follower.inside():
            args, kwargs = call.arguments(tensors := recording.stand_ins(call, tensors))
    elif not follower.is_audited(any(x[3] for x in call.forms)):
        return apply(kind, *args, **kwargs)
    elif auditor.ranks > 1:
        auditor.unrepeatable("", kind.__name__)
        return follower.transparent(lambda: apply(kind, *args, **kwargs), args)

    def backward(*args: Any) -> Any:
        return auditor.shielded(noting, kind.backward, *args)

    spy = type(kind)(kind.__name__, (kind,), {"backward": staticmethod(backward)})
    inputs, values = [kit.read(x) for x in tensors], follower.values(tensors)
    draws = follower.draws
    with follower.inside(bool(recording)):  # In a recording it is one call.
        result = call.perform(lambda: apply(spy, *args, **kwargs), tensors, inputs)
    outputs = call.outputs(result, tensors)
    if recording:
        recording.add(call, tensors, result)
    link = Link(None, values, tensors, lambda _, wanted: [returned[i] for i in wanted])
    if any(values) and follower.draws > draws:
        auditor.unjudged("backward", kind.__name__, DRAWN_ONCE)
    elif follower.draws == draws and call.dtype and all(x is not None for x in inputs):
        link.observed = observed = Observed(
            operator=kind.__name__,
            kind="function",
            inputs=inputs,
            names=[f"input {i}" for i in range(len(inputs))],
            dtype=call.dtype,
            run=partial(_forward_only, call),
            probes=[(call.exactly, "float64"), (call.again, call.dtype)],
        )
        with follower.inside():
            arrays = [kit.read(y) for y in outputs]
        names = list(inspect.signature(kind.forward).parameters)[1:]
        follower.recording = None
        try:
            judged = CustomCall(follower, call, names, inputs, arrays).give_meaning(observed)
        finally:
            follower.recording = recording
        with follower.inside():
            auditor.forward(observed, judged)
    follower.gradients.link(link, outputs)
    return result


def _forward_only(
    call: Invocation, inputs: Tensors, gradients: Any = None, *_: Any, **__: Any
) -> Any:
    if gradients is not None:
        raise ValueError("a backward of the user's own is no reference for itself")
    return call.exactly(inputs)


def checkpointed(follower: Any, operator: str, run: Any) -> Any:
    """`run`, whose later results must be those of its first call."""
    kit, first, site = follower.kit, list[Any](), follower.auditor.site()

    def compare(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        outputs = tensors_in(kit, result)
        now, dtype = [kit.read(y) for y in outputs], coarsest([kit.form(y)[0] for y in outputs])
        if not first:
            first.append(now)
        elif len(now) != len(first[0]) or not all(map(partial(_agree, dtype), first[0], now)):
            cause = "the recomputed forward differs from the one that gave the loss"
            follower.auditor.report("backward", operator, cause, site)
        else:
            follower.auditor.count("checkpointed regions that recomputed the same")
        return result

    @wraps(getattr(run, "forward", run))
    def compared(*args: Any, **kwargs: Any) -> Any:
        return follower.auditor.shielded(compare, run, *args, **kwargs)

    return compared


def _agree(dtype: str, a: Any, b: Any) -> bool:
    if same(a, b) or a is None or b is None or a.shape != b.shape or a.dtype.kind != "f":
        return same(a, b)
    with np.errstate(all="ignore"):
        return not (np.abs(a - b) > quick(a, dtype)).any()


@contextmanager
def _unwrapped(follower: Any) -> Iterator[None]:
    """A compiler must find the framework as it would without the audit."""
    was = follower.calls.on
    follower.calls.switch(False)
    try:
        with follower.inside():
            yield
    finally:
        follower.calls.switch(was)


@contextmanager
def _without_trace(follower: Any, region: Region, random: Any, *roots: Any) -> Iterator[None]:
    kit = follower.kit
    kept = [(x, kit.read(x)) for x in region.buffers]
    try:
        with follower.auditor.unchanged(region.eager, *roots), random_state(kit, random):
            yield
    finally:
        with follower.inside():
            for tensor, before in kept:
                if not same(kit.read(tensor), before):
                    kit.write(tensor, before)


def graph(follower: Any, region: Region, args: Any, kwargs: Any) -> Any:
    kit, auditor, compiled = follower.kit, follower.auditor, partial(region.run, *args, **kwargs)
    if follower.recording and follower.is_outermost:
        return region.eager(*args, **kwargs)
    if not follower.is_outermost:
        return compiled()
    if not follower.is_audited(region.training):
        with _unwrapped(follower):
            return compiled()
    recording, random = Recording(kit, follower.gradients), kit.random_state()
    arguments = tensors_in(kit, (args, kwargs))
    meant, drawn = list[Any](), None
    try:
        with _without_trace(follower, region, random, args, kwargs):
            follower.recording = recording
            result, drawn = region.eager(*args, **kwargs), kit.random_state()[1]
            with follower.inside():
                meant = recording.finish(result, arguments, region.buffers)
    except Exception as error:
        recording.refusal = f"cannot run eagerly ({type(error).__name__}: {error})".split("\n")[0]
    finally:
        follower.recording = None
    passed, tensors = {*map(id, arguments)}, recording.tensors
    if any(id(x) not in passed and follower.gradients.is_stray(x) for x in tensors):
        recording.refusal = "makes a call that is not seen"
    tensors = arguments if recording.refusal else tensors
    link = Link(None, follower.values(tensors), tensors)
    with _unwrapped(follower):
        result = compiled()
    outputs = tensors_in(kit, result)
    if not recording.refusal and drawn != kit.random_state()[1]:
        recording.refusal = "draws other random numbers than its code does eagerly"
    with follower.inside():
        if recording.refusal:
            auditor.unjudged("forward", region.operator, recording.refusal, region.site)
        elif len(outputs) != len(meant):
            cause = f"it returns {len(outputs)} tensors, and {len(meant)} in eager mode"
            auditor.report("forward", region.operator, cause, region.site)
        elif recording.dtype:
            if any(kit.is_trained(x) and not kit.is_trained(y) for x, y in zip(meant, outputs)):  # noqa: B905
                cause = "an output has no gradient, which it has in eager mode"
                auditor.report("backward", region.operator, cause, region.site)
            link.shares = again = _again(follower, region, recording, random, args, kwargs)
            link.inner = recording.backward
            link.observed = _observed(region, recording, arguments, len(outputs))
            link.observed.alone = partial(_reruns, follower, region, recording, again)
            region.prove(outputs)
            outputs += [tensors[i] for i in recording.written]
            auditor.forward(link.observed, [kit.read(y) for y in outputs])
            follower.gradients.link(link, outputs)
    return result


def _observed(region: Region, recording: Recording, arguments: list[Any], count: int) -> Observed:
    tensors, numbers = recording.tensors, {id(x): i for i, x in enumerate(arguments)}
    leaves = {i: x for i, x in enumerate(tensors) if id(x) not in numbers}
    return Observed(
        operator=region.operator,
        kind="graph",
        inputs=recording.arrays,
        names=[f"input {numbers[id(x)]}" if id(x) in numbers else "the parameter" for x in tensors],
        dtype=recording.dtype,
        run=recording.run,
        leaves=leaves
        | {-1 - j: leaves[i] for j, i in enumerate(recording.written, count) if i in leaves},
        site=region.site,
    )


def _reruns(
    follower: Any,
    region: Region,
    recording: Recording,
    again: Callable[..., Tensors],
    given: Tensors | None,
    wanted: Sequence[int],
) -> Iterator[Rerun]:
    """First the eager run's calls, compiled by themselves, and then the region as it is."""
    kit, constants = follower.kit, recording.constants.values()
    inputs = [*recording.arrays, *(x for x, _ in constants)]
    forms = [*recording.forms, *(form for _, form in constants)]

    def results(code: str) -> Tensors:
        with _unwrapped(follower), kit.modes(given is not None, None):
            run = defined(kit, code)
            return evaluate(kit, lambda x: run(*x), inputs, forms, (), given, wanted)

    if all(x.is_constant or can_be_written(x.call) for x in recording.steps):
        code = code_of_region(recording, region.compiler)
        written = partial(reproducer, kit, code, inputs, forms, given, wanted)
        yield Rerun(_NOT_AS_EAGER, partial(results, code), written)
    yield Rerun(_NOT_AS_EAGER, partial(again, given, wanted))


def _again(
    follower: Any, region: Region, recording: Recording, random: Any, args: Any, kwargs: Any
) -> Callable[[Tensors | None, Sequence[int]], Tensors]:
    """The compiled region is run again, on copies of its arguments and its real parameters."""
    kit, call = follower.kit, Invocation(follower.kit, region.operator, region.run)
    arguments = call.take(args, kwargs)
    arrays = [kit.read(x) for x in arguments]

    def again(given: Tensors | None, wanted: Sequence[int]) -> Tensors:
        pairs = zip(arguments, arrays, call.forms, strict=True)
        leaves = {id(x): kit.make(array, *form) for x, array, form in pairs}
        with _without_trace(follower, region, random), _unwrapped(follower):
            with kit.modes(True, call.autocast):
                copies = {key: x.clone() for key, x in leaves.items()}
                outputs = call.apply([copies[id(x)] for x in arguments], False)
            written = (recording.tensors[i] for i in recording.written)
            outputs += [copies.get(id(x), x) for x in written]
            if given is None:
                return [kit.read(y) for y in outputs]
            inputs = [leaves.get(id(x), x) for x in recording.tensors]
            return differentiate(kit, outputs, given, inputs, wanted)

    return again
