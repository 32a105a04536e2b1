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
from conformance_torch._audit.alone import flat
from conformance_torch._audit.collectives import Collectives
from conformance_torch._audit.gradients import Gradients, edges_of, leaves_of
from conformance_torch._audit.late_hooks import LateHooks
from conformance_torch._audit.losses import loss_around
from conformance_torch._audit.operators import OperatorCall, written_by
from conformance_torch._audit.reruns import Reruns
from conformance_torch._audit.resident import held, placeholder
from conformance_torch._audit.routes import Route
from conformance_torch._audit.table import entry_of, in_tf32
from conformance_torch._audit.tape import Tape
from conformance_torch._audit.tensors import is_dense, is_plain, overwrite, unseen
from conformance_torch._audit.writes import Scope, Writes

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "symm_mem")
_NOT_OURS = (*_COLLECTIVES, "profiler", "fsdp", "_dtensor", "prim")
_IN_EVERY_DTYPE = ("aten", "prims", "torchvision", "torchaudio", "mkldnn", "inductor")
"""Their kernels choose their code by dtype and device, so they may be given float64."""


@cache
def kind_of(function: Any) -> str:
    if function.namespace in _NOT_OURS:
        return "other"
    if function.namespace not in _IN_EVERY_DTYPE and not function.is_view:
        return "custom"
    if kind := entry_of(function).kind:
        return kind
    if torch.Tag.inplace_view in function.tags:
        return "other"
    if function.is_view:
        return "other" if function.__name__.startswith("_") else "view"
    return "draw" if torch.Tag.nondeterministic_seeded in function.tags else "operator"


@dataclass(eq=False)
class Strand:
    """What one of the script's threads is in the middle of."""

    hidden: int = 0
    """Above zero, calls belong to something that is judged as a whole."""
    tapes: list[Tape] = field(default_factory=list)
    seen: list[Callable[[OperatorCall], None]] = field(default_factory=list)
    substitute: Callable[..., Any] | None = None
    """While a compiled graph is run eagerly: what makes its random draws."""
    postponed: list[Callable[[], None]] | None = None
    """And what is to be reported once that run is over."""
    scopes: list[Scope] = field(default_factory=list)


class Calls(internals.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, auditor: Auditor, observe_custom: Callable[..., Any]) -> None:
        super().__init__()
        self.auditor, self._observe_custom, self.writes = auditor, observe_custom, Writes(auditor)
        self.whole_pass = True
        self.unfinished: dict[Gradients, None] = {}
        self.late_hooks = LateHooks(auditor)
        self.is_probing = self.has_saving_hooks = False
        """A backward pass of the audit's own is running; the script recomputes or offloads."""
        self.collectives, self.is_on = Collectives(), False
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

    @property
    def is_following(self) -> bool:
        return not self.here.hidden and bool(self.auditor.active or self.here.tapes)

    def notice(self, tensors: list[Any], what: str, no_data: bool = False) -> None:
        """Whether something that was not seen has written to them."""
        with unseen():
            self.writes.notice(tensors, self.here.scopes, what, no_data)

    def note_tf32(self) -> None:
        for scope in self.here.scopes:
            scope.uses_tf32 = True

    def tell(self, report: Callable[[], None]) -> None:
        if self.here.postponed is None:
            report()
        else:
            self.here.postponed.append(report)

    def when_linked(self, outputs: Sequence[Any], follow: Callable[[], None]) -> None:
        self._pending[self.here] = outputs, follow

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
        if not self.is_on:
            return function(*args, **kwargs)
        is_ours = isinstance(function, internals.Operator)
        if self.collectives.in_flight and is_ours and not _only_passes_on(function):
            self.auditor.guarded(self.collectives.before_use)(flat([args, list(kwargs.values())]))
        around = self._pass_on if self.here.hidden else self._dispatch
        return self.auditor.shielded(partial(around, function), function, *args, **kwargs)

    def _pass_on(self, function: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call that is not judged by itself. What it may write to is known to change."""
        is_known = isinstance(function, internals.Operator)
        is_collective = is_known and function.namespace in _COLLECTIVES
        if is_known and not is_collective and kind_of(function) != "custom":
            written = written_by(function, args, kwargs)
        else:
            written = flat([args, list(kwargs.values())])
        if written:
            with unseen():
                self.writes.forget(written, for_ever=is_collective)
        if not is_collective:
            return run(*args, **kwargs)
        route = Route.of(function, args, kwargs) if self.auditor.audited_now else None
        run, tapes = partial(run, *args, **kwargs), [] if self.here.hidden else self.here.tapes
        result = self.collectives.follow(route, tapes, run) if route else self.collectives.wait(run)
        with unseen():
            self.writes.forget(flat(result), for_ever=True)
        return result

    def _dispatch(self, function: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`run` makes the script's own call of `function`."""
        tensors = flat([args, list(kwargs.values())])
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        pass_on = partial(self._pass_on, function, run, *args, **kwargs)
        if not isinstance(function, internals.Operator):
            self.auditor.unjudged("", function.name(), "is a higher-order operator")
            return pass_on()
        kind = kind_of(function)
        computes = kind in ("operator", "custom")
        # Autograd saves an output through `detach`, while the call that made it is still running.
        if function is torch.ops.aten.detach.default:
            tracked = False
        else:
            self.link()
        if self.auditor.between_steps and kind != "other":
            with unseen():
                self.auditor.begin_step(tracked and computes)
        if not self.is_following or not all(map(is_plain, tensors)):
            if tensors and computes and self.auditor.active:
                self.auditor.unjudged("", str(function), "takes a kind of tensor that is not known")
            return pass_on()
        self.has_saving_hooks |= bool(tracked and internals.saved_tensor_hooks())
        if self.auditor.active and (loss := loss_around(function)):
            with unseen():
                self.auditor.events.loss(loss)
        if _only_points(function, args):
            for tape in self.here.tapes:
                tape.forget(args[0])
            return run(*args, **kwargs)
        if kind == "custom" and tensors:
            return self._observe_custom(self, function, run, args, kwargs)
        if function.namespace in _COLLECTIVES:
            return self._communicate(function, args, kwargs, pass_on)
        if function.is_view and not self.here.tapes and not (tracked and kind != "other"):
            return run(*args, **kwargs)
        call = OperatorCall(function, args, kwargs)
        if self.here.substitute and (kind == "draw" or call.name == "native_dropout"):
            run = partial(self.here.substitute, call)
        run = partial(run, *args, **kwargs)
        if kind != "other" or self.here.tapes:
            run = partial(self._observe, call, "other" if kind == "custom" else kind, tracked, run)
        if function.is_view or kind == "reshape":
            return run()
        return self._with_fingerprints(call, kind, tracked, run)

    def _communicate(self, function: Any, args: Any, kwargs: Any, pass_on: Any) -> Any:
        """A function around it is never run again, since the other ranks would not join in."""
        route = Route.of(function, args, kwargs) if self.here.scopes else None
        for scope in self.here.scopes if route else ():
            scope.communicates = True
            scope.is_opaque |= not (route and route.kind) and "barrier" not in function.__name__
        result = pass_on()
        if _only_passes_on(function):
            with unseen():
                for tape in self.here.tapes:
                    tape.add(list, tape.read(args[:1]), [internals.inner_of(result)], rounds=False)
        return result

    def _with_fingerprints(self, call: OperatorCall, kind: str, tracked: bool, run: Any) -> Any:
        written = [call.tensors[i] for i in call.written]
        # Sharding frees a storage and allocates it anew, with other contents, to overwrite it.
        read = [x for i, x in enumerate(call.tensors) if not call.only_overwrites(i)]
        self.notice(read, f"an input of aten.{call.name}")
        with unseen():
            # Another thread may be reading its own part of the same storage.
            (self.writes.forget if self.auditor.is_aside else self.writes.preserve)(written)
        result = run()
        with unseen():
            made = {id(x): x for x in (*flat(result), *written)}
            self.writes.record(made.values(), tracked and kind == "operator")
            if call.name == "empty":
                self.writes.allocated(result)
        return result

    def _observe(self, call: OperatorCall, kind: str, tracked: bool, run: Callable[[], Any]) -> Any:
        # A compiled graph's eager twin is judged only where eager mode itself is known to err.
        wanted = self.auditor.active or "ctc" in call.name or (kind != "operator" and tracked)
        wanted = wanted and bool(call.tensors) and kind not in ("draw", "other")
        edges = edges_of(call.tensors) if tracked else {}
        with unseen():
            reads = [x.read(call.tensors) for x in self.here.tapes]
            count = len(call.tensors) if wanted else 0
            inputs = [self._input(call, i, kind, tracked) for i in range(count)]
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
                    inputs += [held(x) for x in call.tensors[len(inputs) :]]
                    self._report(call, kind, inputs, outputs, edges)
                _check_rate(self.auditor, call, outputs)
        call.release()
        return result

    def _input(self, call: OperatorCall, number: int, kind: str, tracked: bool) -> Any:
        tensor = call.tensors[number]
        if kind != "operator":
            return placeholder(tensor)
        is_written = any(_share_memory(tensor, call.tensors[i]) for i in call.written)
        if is_written or self.auditor.is_aside:
            return held(tensor, copy=True)
        return self.writes.hold(tensor) if tracked else held(tensor)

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
            read = partial(held, copy=self.auditor.is_aside)
            found = [None if skip else read(x) for x, skip in zip(outputs, skipped, strict=True)]
            self.auditor.forward(observed, found, partial(overwrite, outputs))
        # An operator that writes to a view has its node on the base. Its backward calls are judged.
        if edges and not any(
            internals.is_view(call.tensors[i]) for i in call.written if i in edges
        ):
            if kind != "reshape":
                observed.site = observed.site or self.auditor.site()
                reruns.remember(call.tensors if kind == "operator" else ())
            if not self.auditor.is_aside:
                observed.inputs = call.without_values(inputs, edges)
            hooked = kind != "reshape" and (self.auditor.active or "ctc" in call.name)
            follow = partial(self.follow, reruns, edges, outputs, math.inf if hooked else None)
            self.when_linked(outputs, follow)

    def follow(self, reruns: Reruns, edges: Any, outputs: Sequence[Any], since: Any) -> None:
        reruns.observed.leaves = leaves_of(edges) | dict(reruns.observed.leaves)
        if since is not None:
            Gradients(self, reruns, edges, outputs, since)


def _only_passes_on(function: Any) -> bool:
    """It reads no value, so what it is given may still be on its way from another rank."""
    return bool(function.is_view or function.overloadpacket.__name__ in internals.AWAITING)


def _only_points(function: Any, args: Any) -> bool:
    """It gives a tensor a storage, or copies one onto itself, as Triton's interpreter does."""
    if function.overloadpacket is torch.ops.aten.set_:
        return True
    is_bytes = function is torch.ops.aten.copy_.default and args[0].dtype == torch.uint8
    return is_bytes and _share_memory(*args[:2]) and args[0].data_ptr() == args[1].data_ptr()


def _share_memory(a: Any, b: Any) -> bool:
    return a is b or (is_dense(a) and is_dense(b) and a.untyped_storage() is b.untyped_storage())


def _record(tape: Tape, call: OperatorCall, kind: str, read: list[int], outputs: list[Any]) -> None:
    read = read + tape.read(call.tensors[len(read) :])
    writes, entry = [read[i] for i in call.written], entry_of(call.function)
    tape.has_kinks |= entry.has_kinks
    tape.has_strangers |= call.name == "lift_fresh" and outputs[0].is_floating_point()
    if kind == "draw" or (kind == "other" and not call.function.is_view and not call.written):
        apply: Any = (lambda x: [x[1].copy_(x[0])]) if call.written else list
        tape.add(apply, tape.keep(outputs) + writes, outputs, rounds=False, writes=writes)
    else:
        dtype = "tf32" if call.tensors and in_tf32(call.function, call.tensors[0]) else None
        how = {"rounds": kind == "operator", "detaches": call.name == "detach", "dtype": dtype}
        apply = call.apply
        if call.function in _VIEWS:
            apply = partial(_viewed, outputs[0].shape, partial(tape.is_written, read[0]))
        tape.add(apply, read, outputs, writes=writes, **how)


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
