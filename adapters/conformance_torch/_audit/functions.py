"""Custom autograd functions, and checkpointing of the reentrant kind, which is one."""

import inspect
import sys
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from conformance import Auditor, Observed
from conformance_torch._audit import internals
from conformance_torch._audit.alone import Table, array, flat, native
from conformance_torch._audit.calls import Calls, is_plain
from conformance_torch._audit.gradients import edges_of
from conformance_torch._audit.journal import Journal
from conformance_torch._audit.operators import Slot
from conformance_torch._audit.reruns import RECOMPUTED, Reruns
from conformance_torch._audit.tape import Tape
from conformance_torch._audit.tensors import (
    coarsest,
    dtype_of,
    layout_of,
    random_state,
    runner,
    same_draws,
    set_random_state,
    unseen,
)

_MARKERS = ("torch.distributed", "torch.nn.parallel")
"""DDP's and FSDP's functions only mark a place in the backward pass."""


def _is_transparent(kind: Any) -> bool:
    """Only its inner calls are judged. A Dirichlet draw is no function of its parameters: its
    gradient is that of the quantile, which a kernel of its own computes."""
    return kind is internals.DirichletDraw or kind.__module__.startswith(_MARKERS)


def note_unseen(auditor: Auditor, losses: Sequence[Any]) -> None:
    """A function or a compiled graph whose forward escaped the audit must not pass for judged."""
    nodes = list({x.grad_fn: None for x in losses if x.grad_fn})
    seen = set(nodes)
    for node in nodes:
        kind = internals.function_of(node) or CheckpointFunction
        if not (kind is CheckpointFunction or _is_transparent(kind) or node.metadata):
            auditor.unjudged("backward", kind.__name__, "was applied out of the audit's sight")
        new = {x for x, _ in node.next_functions if x} - seen
        seen |= new
        nodes += new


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
    if (
        not tracked
        or not (calls.auditor.active or calls.here.tapes)
        or not all(map(is_plain, tensors))
    ):
        return apply(*args)
    numbers = {id(x): Slot(i) for i, x in enumerate(tensors)}
    template, edges = [numbers.get(id(x), x) for x in args], edges_of(tensors)
    layouts, tape, outer = (
        [layout_of(x) for x in tensors],
        Tape(honours_detach=False),
        calls.here.tapes,
    )
    with unseen():
        inputs, state = [array(x, copy=True) for x in tensors], random_state(tensors[0].device)
        reads = [x.read(tensors) for x in outer]
    versions, autocast = (
        [internals.version_of(x) for x in tensors],
        autocast_now(tensors[0].device.type),
    )
    tape.start(tensors)
    calls.here.tapes = [tape]
    try:
        outputs = flat(result := apply(*args))
    finally:
        calls.here.tapes = outer
    with unseen():
        tape.end(outputs)
        for own, read in zip(outer, reads, strict=True):
            own.add(partial(_filled, kind.apply, template), read, outputs, rounds=False)
    takes_context = kind.setup_context is torch.autograd.Function.setup_context
    names = list(inspect.signature(kind.forward).parameters)[takes_context:] + ["input"] * len(args)
    observed = Observed(
        operator=kind.__name__.removeprefix("GeneratedBackwardFor_"),
        kind="function",
        inputs=inputs,
        names=[names[template.index(Slot(i))] for i in range(len(tensors))],
        dtype=coarsest({*tape.dtypes, *map(dtype_of, (*tensors, *outputs))}),
        run=runner(tape.replay, layouts),
        probes=_probes(calls, kind, template, layouts, state),
        site=calls.auditor.site(),
    )
    written = [i for i, x in enumerate(tensors) if internals.version_of(x) != versions[i]]
    call = {
        "function": "",
        "named": {},
        "arguments": template,
        "inputs": layouts,
        "written": written,
    }
    observed.alone = reruns = Reruns(
        observed, kind.apply, call | autocast, state, partial(_code, kind, template)
    )
    reruns.remember(tensors)
    if not any(internals.is_view(tensors[i]) for i in written):
        calls.follow(reruns, edges, outputs, sys.maxsize)
    return result


def autocast_now(device: str) -> Table:
    dtype = {"torch": str(torch.get_autocast_dtype(device)).removeprefix("torch.")}
    return {"autocast": [device, dtype, True]} if torch.is_autocast_enabled(device) else {}


def _filled(function: Callable[..., Any], template: Sequence[Any], tensors: Any) -> list[Any]:
    return flat(function(*(tensors[x.number] if isinstance(x, Slot) else x for x in template)))


def _probes(calls: Calls, kind: Any, template: Any, layouts: list[Table], state: Any) -> list[Any]:
    """The user's own forward, which alone knows what a kernel outside torch computes."""

    def forward(dtype: str | None, inputs: Any) -> list[Any]:
        device = layouts[0]["device"]
        with unseen(), calls.auditor.unchanged(kind, template), same_draws(device), torch.no_grad():
            set_random_state(device, state)
            own = [x | {"dtype": dtype} if dtype and "float" in x["dtype"] else x for x in layouts]
            tensors = [native(*pair, strided=False) for pair in zip(inputs, own, strict=True)]
            with Journal():
                return [array(x, copy=True) for x in _filled(kind.apply, template, tensors)]

    own = coarsest(x["dtype"] for x in layouts)
    wider = ["float64", "float32"][: 1 + own.endswith("16")]
    return [*((partial(forward, x), x) for x in wider), (partial(forward, None), own)]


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
            now = [x.detach().double().cpu() for x in floats]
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
