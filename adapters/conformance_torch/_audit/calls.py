"""Seeing each operator call, below autograd and autocast."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from conformance import Auditor
from conformance_torch._audit import internals
from conformance_torch._audit.alone import array, flat
from conformance_torch._audit.gradients import Gradients, edges_of, leaves_of
from conformance_torch._audit.late_hooks import LateHooks
from conformance_torch._audit.operators import OperatorCall, placeholder
from conformance_torch._audit.reruns import Reruns
from conformance_torch._audit.table import entry_of, in_tf32
from conformance_torch._audit.tape import Tape
from conformance_torch._audit.tensors import overwrite, unseen

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_NOT_OURS = ("c10d", "_c10d_functional", "profiler", "fsdp", "_dtensor", "prim")


@cache
def kind_of(function: Any) -> str:
    if function.namespace in _NOT_OURS:
        return "other"
    if kind := entry_of(function).kind:
        return kind
    if torch.Tag.inplace_view in function.tags:
        return "other"
    if function.is_view:
        return "other" if function.__name__.startswith("_") else "view"
    return "draw" if torch.Tag.nondeterministic_seeded in function.tags else "operator"


def is_plain(tensor: Any) -> bool:
    known = tensor.layout in (torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    subclass = subclass or internals.is_wrapped(tensor)
    return known and not (subclass or tensor.is_meta or tensor.is_quantized)


@dataclass(eq=False)
class Strand:
    """What one of the script's threads is in the middle of."""

    hidden: int = 0
    """Above zero, calls belong to something that is judged as a whole."""
    tapes: list[Tape] = field(default_factory=list)
    seen: list[Callable[[OperatorCall], None]] = field(default_factory=list)
    substitute: Callable[..., Any] | None = None
    """While a compiled graph is run eagerly: what makes its random draws."""


class Calls(internals.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, auditor: Auditor) -> None:
        super().__init__()
        self.auditor = auditor
        self.deliver: Callable[..., None] = auditor.backward
        self.whole_pass = True
        self.unfinished: dict[Gradients, None] = {}
        self.late_hooks = LateHooks(auditor)
        self.is_on = False
        self._main, self._local = Strand(), threading.local()
        self._pending: dict[Strand, tuple[Sequence[Any], Callable[[], None]]] = {}
        """Each thread's last call, with its outputs, until that is linked."""

    @property
    def here(self) -> Strand:
        """Autograd's own threads go on with the main one's work."""
        return getattr(self._local, "strand", self._main)

    def follow_thread(self) -> None:
        self._local.strand = Strand()
        self.auditor.follow_thread()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would silently run eagerly."""
        return True

    def hide(self, really: bool = True) -> None:
        self.here.hidden += really

    def show(self, really: bool = True) -> None:
        self.here.hidden -= really

    @contextmanager
    def aside(self) -> Iterator[None]:
        with self.auditor.paused(), unseen(saving=True):
            yield

    def link(self) -> None:
        """Autograd gives a call its node only once the call has returned."""
        for strand, (outputs, _) in list(self._pending.items()):
            is_ready = strand is self.here or any(x.grad_fn for x in outputs)
            if is_ready and (pending := self._pending.pop(strand, None)):
                pending[1]()

    # Or torch 2.9 traces this, in a frame that it has given up on.
    @internals.dynamo.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A sharded tensor finds its result's shape by a call on fake tensors.
        if internals.is_faking():
            return function(*args, **kwargs)
        if any(x.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for x in types):
            return NotImplemented
        if self.here.hidden or not self.is_on:
            return function(*args, **kwargs)
        return self.auditor.shielded(partial(self._dispatch, function), function, *args, **kwargs)

    def _dispatch(self, function: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`run` makes the script's own call of `function`."""
        tensors = flat([args, list(kwargs.values())])
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if not isinstance(function, internals.Operator):
            self.auditor.unjudged("", function.name(), "is a higher-order operator")
            return run(*args, **kwargs)
        kind = kind_of(function)
        # Autograd saves an output through `detach`, while the call that made it is still running.
        if function is torch.ops.aten.detach.default:
            tracked = False
        else:
            self.link()
        if self.auditor.between_steps and kind != "other":
            with unseen():
                self.auditor.begin_step(tracked and kind == "operator")
        if not (self.auditor.active or self.here.tapes) or not all(map(is_plain, tensors)):
            if tensors and kind == "operator" and self.auditor.active:
                self.auditor.unjudged("", str(function), "takes a kind of tensor that is not known")
            return run(*args, **kwargs)
        if not self.here.tapes and (
            kind == "other" or (kind in ("view", "reshape") and not tracked)
        ):
            return run(*args, **kwargs)
        call = OperatorCall(function, args, kwargs)
        if self.here.substitute and (kind == "draw" or call.name == "native_dropout"):
            run = partial(self.here.substitute, call)
        return self._observe(call, kind, tracked, partial(run, *args, **kwargs))

    def _observe(self, call: OperatorCall, kind: str, tracked: bool, run: Callable[[], Any]) -> Any:
        # A compiled graph's eager twin is judged only where eager mode itself is known to err.
        wanted = self.auditor.active or "ctc" in call.name or (kind != "operator" and tracked)
        wanted = wanted and bool(call.tensors) and kind not in ("draw", "other")
        edges = edges_of(call.tensors) if tracked else {}
        with unseen():
            reads = [x.read(call.tensors) for x in self.here.tapes]
            inputs = [
                array(x, copy=tracked or i in call.written or self.auditor.is_aside)
                if kind == "operator"
                else placeholder(x)
                for i, x in enumerate(call.tensors if wanted else ())
            ]
        result = run()
        if not all(map(is_plain, flat(result))):
            return result
        with unseen():
            outputs = call.returned(result)
            for listener in self.here.seen:
                listener(call)
            if outputs:
                for tape, read in zip(self.here.tapes, reads, strict=True):
                    _record(tape, call, kind, read, outputs)
                if wanted:
                    inputs += [array(x) for x in call.tensors[len(inputs) :]]
                    self._report(call, kind, inputs, outputs, edges)
                _check_rate(self.auditor, call, outputs)
        call.release()
        return result

    def _report(
        self, call: OperatorCall, kind: str, inputs: list[Any], outputs: list[Any], edges: Any
    ) -> None:
        observed, function = call.observed(inputs, outputs), call.function
        if call.name == "linalg_eig":
            self.auditor.unjudged("", observed.operator, "has more than one right result")
            return
        named = {k: call.template[k] for k in call.passed}
        own = {
            "function": function.__name__,
            "named": named,
            "arguments": [],
            "written": call.written,
        }
        code = "" if function.namespace == "aten" else None
        reruns = Reruns(
            observed, function, own | {"inputs": call.layouts}, call.state, lambda: code
        )
        observed.alone = reruns
        if kind == "operator":
            results = range(call.count, len(call.dtypes))
            # Of equal values, any may be the one whose index is given.
            indices = outputs[0].is_floating_point() and not call.name.startswith("_foreach")
            skipped = [
                i in results or (indices and x.dtype == torch.int64) for i, x in enumerate(outputs)
            ]
            read = partial(array, copy=self.auditor.is_aside)
            found = [None if skip else read(x) for x, skip in zip(outputs, skipped, strict=True)]
            self.auditor.forward(observed, found, partial(overwrite, outputs))
        # An operator that writes to a view has its node on the base. Its backward calls are judged.
        if edges and not any(
            internals.is_view(call.tensors[i]) for i in call.written if i in edges
        ):
            if kind != "reshape":
                observed.site = observed.site or self.auditor.site()
                reruns.remember(call.tensors if kind == "operator" else ())
            hooked = kind != "reshape" and (self.auditor.active or "ctc" in call.name)
            follow = partial(self.follow, reruns, edges, outputs, math.inf if hooked else None)
            self._pending[self.here] = outputs, follow

    def follow(self, reruns: Reruns, edges: Any, outputs: Sequence[Any], since: Any) -> None:
        reruns.observed.leaves = leaves_of(edges) | dict(reruns.observed.leaves)
        if since is not None:
            Gradients(self, reruns, edges, outputs, since)


def _record(tape: Tape, call: OperatorCall, kind: str, read: list[int], outputs: list[Any]) -> None:
    read = read + tape.read(call.tensors[len(read) :])
    tape.written |= {call.tensors[i].untyped_storage().data_ptr() for i in call.written}
    if kind == "draw" or (kind == "other" and not call.function.is_view and not call.written):
        read = tape.read([x.clone() for x in outputs]) + [read[i] for i in call.written]
        apply: Any = (lambda x: [x[1].copy_(x[0])]) if call.written else list
        tape.add(apply, read, outputs, rounds=False)
    else:
        dtype = "tf32" if call.tensors and in_tf32(call.function, call.tensors[0]) else None
        how = {"rounds": kind == "operator", "detaches": call.name == "detach", "dtype": dtype}
        apply = call.apply
        if call.function in _VIEWS:
            address = outputs[0].untyped_storage().data_ptr()
            apply = partial(_viewed, outputs[0].shape, lambda: address in tape.written)
        tape.add(apply, read, outputs, **how)


def _viewed(shape: Any, is_written: Callable[[], bool], tensors: list[Any]) -> list[Any]:
    """A float64 copy may have strides that allow no view. Another copy does, if nothing writes."""
    return [tensors[0].view(shape) if is_written() else tensors[0].reshape(shape)]


def _check_rate(auditor: Auditor, call: OperatorCall, outputs: list[Any]) -> None:
    """Other draws are taken as they come."""
    rate = call.template.get("p")
    if call.name in ("bernoulli_", "native_dropout") and isinstance(rate, float) and auditor.active:
        mask, kept = (outputs[0], rate) if call.name == "bernoulli_" else (outputs[1], 1 - rate)
        count, found = mask.numel(), float(mask.count_nonzero())
        if abs(found - count * kept) > 7 * math.sqrt(count * kept * (1 - kept)) + 12:
            cause = f"it keeps a share of {found / count:.3g}, where {kept:.3g} was asked for"
            auditor.report("forward", f"aten.{call.name}", cause)
