"""Custom autograd functions and operators, and reentrant checkpointing, which is a function."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from conformance import Auditor
from conformance_torch._audit import internals
from conformance_torch._audit.alone import Table, flat
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.custom import CustomCall
from conformance_torch._audit.operators import Slot, signature_of, written_by
from conformance_torch._audit.repeater import Repeater
from conformance_torch._audit.reruns import RECOMPUTED
from conformance_torch._audit.tensors import (
    is_plain,
    unseen,
)

_MARKERS = ("torch.distributed", "torch.nn.parallel")
"""DDP's and FSDP's functions only mark a place in the backward pass."""


def _is_transparent(kind: Any) -> bool:
    """Only its inner calls are judged. A Dirichlet draw is no function of its parameters: its
    gradient is that of the quantile, which a kernel of its own computes. SyncBatchNorm's takes in
    the other ranks' outputs."""
    return kind in (internals.DirichletDraw, internals.SyncBatchNorm) or kind.__module__.startswith(
        _MARKERS
    )


def note_unseen(auditor: Auditor, nodes: Sequence[Any]) -> None:
    """A function or a compiled graph whose forward escaped the audit must not pass for judged."""
    for node in nodes:
        kind = internals.function_of(node) or CheckpointFunction
        if not (kind is CheckpointFunction or _is_transparent(kind) or node.metadata):
            auditor.unjudged("backward", kind.__name__, "was applied out of the audit's sight")


def apply_function(calls: Calls, kind: Any, apply: Callable[..., Any], *args: Any) -> Any:
    tensors = list({id(x): x for x in args if isinstance(x, torch.Tensor)}.values())
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if calls.here.hidden or _is_transparent(kind):
        return apply(*args)
    calls.link()
    with unseen():
        calls.auditor.begin_step(tracked)
    if kind is CheckpointFunction and calls.auditor.active:
        return _checkpointed(calls, apply, args)
    if not calls.is_following or not tensors or not all(map(is_plain, tensors)):
        return apply(*args)
    takes_context = kind.setup_context is torch.autograd.Function.setup_context
    parameters = list(inspect.signature(kind.forward).parameters.values())[takes_context:]
    names = [x.name for x in parameters]
    user = Repeater(calls, kind.apply, names, tensors, args, {})
    call = CustomCall(calls, kind.__name__, user, tensors, tracked)
    call.defaults = {x.name: x.default for x in parameters[len(args) :] if x.default is not x.empty}
    call.code, user.owner = partial(_code, kind, user.arguments), kind
    return call.observe(partial(apply, *args))


def apply_operator(calls: Calls, function: Any, run: Any, args: Any, kwargs: Table) -> Any:
    """Below autograd. A function that is written in C++ may be around it, with gradients off."""
    tensors = list({id(x): x for x in flat([args, list(kwargs.values())])}.values())
    tracked = not calls.here.scopes and any(x.requires_grad for x in tensors)
    name = f"{function.namespace}.{function.overloadpacket.__name__}"
    names = list(signature_of(function)[0])
    user = Repeater(calls, function, names, tensors, args, kwargs)
    call = CustomCall(calls, name, user, tensors, tracked)
    written = written_by(function, args, kwargs)
    user.declared = [i for i, x in enumerate(tensors) if any(x is y for y in written)]

    def watched() -> Any:
        below = partial(internals.call_below_modes, function, tensors)
        with calls:
            return (below if run is function else partial(run.through, below))(*args, **kwargs)

    return call.observe(watched)


def _code(kind: Any, template: Sequence[Any]) -> str | None:
    """The class's source, if it needs nothing of the script's but modules and literals."""
    if not all(isinstance(x, Slot | int | float | str | None) for x in template):
        return None
    methods = [kind.forward, kind.backward, *[kind.setup_context] * ("setup_context" in vars(kind))]
    try:
        lines = [textwrap.dedent(inspect.getsource(x)) for x in methods]
    except (OSError, TypeError):
        return None
    needs = []
    for method in methods:
        used = inspect.getclosurevars(inspect.unwrap(method))
        for name, x in {**used.globals, **used.nonlocals}.items():
            if not isinstance(x, ModuleType) and not _is_literal(x):
                return None
            needs.append(
                f"import {x.__name__} as {name}" if isinstance(x, ModuleType) else f"{name} = {x!r}"
            )
    body = textwrap.indent("\n".join(lines), "    ")
    head = "\n".join(dict.fromkeys(needs))
    return f"{head}\n\n\nclass Custom(torch.autograd.Function):\n{body}\n\nFUNCTION = Custom.apply"


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return all(map(_is_literal, value))
    return isinstance(value, int | float | str | None)


def _checkpointed(calls: Calls, apply: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Its calls are judged as they are recomputed, so the two runs must give the same."""
    function, *rest = args
    first: list[Any] = []
    auditor, site, trained = calls.auditor, calls.auditor.site(), []

    def twice(run: Callable[..., Any], *given: Any) -> Any:
        result = run(*given)
        with calls.aside():
            floats = [x for x in flat(result) if x.is_floating_point()]
            now = [x.detach().to(torch.promote_types(x.dtype, torch.float32)) for x in floats]
            gaps = [
                (a - b).norm() > 16 * torch.finfo(x.dtype).eps * a.norm()
                for a, b, x in zip(first, now, floats, strict=False)
            ]
            first[:] = first or [x.clone() for x in now]
        if any(gaps):
            auditor.report("backward", "checkpoint", RECOMPUTED, site)
        return result

    def see(call: Any) -> None:
        if any(x.requires_grad for x in call.tensors):
            trained.append(auditor.site())

    differentiating = torch.is_grad_enabled()
    calls.here.seen.append(see)
    try:
        result = apply(partial(auditor.shielded, twice, function), *rest)
    finally:
        calls.here.seen.remove(see)
    if differentiating and trained and not any(x.requires_grad for x in flat(result)):
        cause = (
            "the gradient is silently dropped: no input of this reentrant checkpoint needs one, so "
            "its parameters get none. Pass use_reentrant=False"
        )
        auditor.report("backward", "checkpoint", cause, site._replace(module=trained[0].module))
    return result
