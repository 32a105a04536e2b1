"""Following a user's PyTorch script, for ``conformance audit``."""

import gc
import math
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch.nn.utils import clip_grad
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from conformance import Auditor
from conformance_torch._audit import internals
from conformance_torch._audit.alone import array, flat
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.casts import outdated
from conformance_torch._audit.controls import Controls
from conformance_torch._audit.cuda_graphs import CudaGraphs
from conformance_torch._audit.functions import apply_function, apply_operator, note_unseen
from conformance_torch._audit.gradients import nodes_behind
from conformance_torch._audit.graphs import OPERATOR, compile_graph
from conformance_torch._audit.kit import KernelKit
from conformance_torch._audit.modules import Modules
from conformance_torch._audit.optimizers import Steps
from conformance_torch._audit.resident import held
from conformance_torch._audit.scaling import Scaling
from conformance_torch._audit.shared_gradients import SharedGradients
from conformance_torch._audit.tensors import is_plain, unseen
from conformance_torch._audit.threads import start_followed
from conformance_torch._audit.transforms import apply_under_transform, is_tracked_outside
from conformance_torch._audit.triton_kernels import noticing_tf32

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def follow(auditor: Auditor) -> "TorchWatcher":
    return TorchWatcher(auditor)


def kit() -> KernelKit:
    return KernelKit()


class TorchWatcher:
    version = str(torch.__version__)
    level = "PyTorch by ATen operator, autograd function and compiled graph"
    module_type = torch.nn.Module

    def __init__(self, auditor: Auditor) -> None:
        self._auditor, self._calls = auditor, Calls(auditor, apply_operator)
        self._thread, self._is_entered = threading.get_ident(), False
        """The mode is entered and left on the thread that imported torch."""
        self._scaling, self._exits = Scaling(self._calls), ExitStack()
        self.controls, self._graphs = Controls(self._calls), CudaGraphs(self._calls)
        self.modules = Modules(self._calls, self._exits)
        self._passes = 0
        self._compiling: Any = None
        """Where the script asked for compiling, until a graph is compiled."""
        known = (x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer))
        self._optimizers = WeakSet(known)
        # Graphs from before the audit would run unseen.
        internals.dynamo.reset()
        self._patch()
        os.register_at_fork(after_in_child=lambda: self._calls.hide(not auditor.follows_fork))

    def _patch(self) -> None:
        scaling, steps, disable = self._scaling, Steps(self._calls), internals.dynamo.disable
        guarded = self._auditor.guarded
        for hook in (
            register_optimizer_step_pre_hook(disable(guarded(steps.before))),
            register_optimizer_step_post_hook(disable(guarded(steps.after))),
            register_optimizer_step_post_hook(disable(self._graphs.see_update)),
        ):
            self._exits.callback(hook.remove)
        self._wrap(torch.optim.Optimizer, "__init__", self._note_optimizer)
        self._wrap(*internals.BACKWARD, self._backward)
        self._wrap(*internals.TRANSFORM, self._differentiate)
        compiling = partial(self._auditor.shielded, self._compile_graph)
        self._patch_with(*internals.COMPILER, compiling)
        self._patch_with(torch, "compile", self._compile)
        self._patch_with(threading.Thread, "start", partial(start_followed, self._calls))
        self._patch_with(*internals.FETCH, partial(self._auditor.shielded, self._fetch))
        for name in ("register_hook", "retain_grad"):
            self._patch_with(torch.Tensor, name, self._hook)
        for schedule in _with_subclasses(torch.optim.lr_scheduler.LRScheduler):
            if "step" in vars(schedule):
                self._wrap(schedule, "step", self._step_schedule)
        if torch.distributed.is_available():
            self._wrap(torch.distributed.Work, "wait", self._wait)
        self._exits.enter_context(
            self._auditor.after_import(internals.SCHEDULES, self._patch_stages)
        )
        self._exits.enter_context(self._auditor.after_import(internals.TRITON, self._patch_triton))
        for name in ("capture_begin", "capture_end", "replay"):
            self._wrap(torch.cuda.CUDAGraph, name, getattr(self._graphs, name))
        self._patch_with(torch.amp.GradScaler, "step", scaling.step)
        for name in ("scale", "get_scale", "unscale_", "update"):
            self._wrap(torch.amp.GradScaler, name, getattr(scaling, name.rstrip("_")))
        for kind in ("norm", "value"):
            name = f"clip_grad_{kind}_"
            self._patch_with(clip_grad, name, partial(scaling.clip, kind), disable)
            self._exits.enter_context(patch.object(torch.nn.utils, name, getattr(clip_grad, name)))
        unbound = vars(torch.autograd.Function)["apply"]

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            original = unbound.__get__(None, kind)
            if not self._calls.is_on or kwargs or internals.is_tracing():
                return original(*args, **kwargs)
            is_wrapped = internals.is_transforming()
            around = apply_under_transform if is_wrapped else apply_function
            return self._auditor.shielded(partial(around, self._calls, kind), original, *args)

        own: Any = classmethod(disable(apply))
        self._exits.enter_context(patch.object(torch.autograd.Function, "apply", own))

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` is shielded, and hidden from the compiler."""
        shielded = partial(self._auditor.shielded, around)
        self._patch_with(owner, name, shielded, internals.dynamo.disable)

    def _patch_with(
        self, owner: Any, name: str, around: Callable[..., Any], decorate: Any = lambda x: x
    ) -> None:
        """`around` takes the original first."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self._exits.enter_context(patch.object(owner, name, decorate(wrapper)))

    def _fetch(self, original: Any, fetcher: Any, *args: Any) -> Any:
        run = partial(original, fetcher, *args)
        return self._auditor.events.fetch(fetcher, fetcher.dataset, run)

    def _hook(self, original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not tensor.is_leaf and self._auditor.audited_now:
            self.modules.is_hooked = True
        return original(tensor, *args, **kwargs)

    def _step_schedule(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._auditor.events.schedule_stepped()
        return original(*args, **kwargs)

    def _wait(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return self._calls.collectives.wait(partial(original, *args, **kwargs))

    def _patch_stages(self) -> None:
        for owner, name in internals.stage_trials():
            self._wrap(owner, name, self._try_stage)

    def _patch_triton(self) -> None:
        self._exits.enter_context(noticing_tf32(self._calls.note_tf32))

    def _try_stage(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A pipeline finds its shapes by a pass on memory that holds anything."""
        self._calls.hide()
        try:
            with self._auditor.paused():
                return original(*args, **kwargs)
        finally:
            self._calls.show()

    def _note_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def _differentiate(self, original: Any) -> Any:
        """At the start of `torch.func.grad` and its like, whose inputs need no gradient."""
        level = original()
        if not internals.is_tracing():
            with internals.outside_transforms(), unseen():
                self._auditor.begin_step(True)
        return level

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("disable") and "-packages" not in sys._getframe(2).f_code.co_filename:
            self._compiling = self._compiling or self._auditor.guarded(self._auditor.site)()
        return original(*args, **kwargs)

    def _compile_graph(self, original: Any, *args: Any) -> Any:
        self._compiling = False
        return compile_graph(self._calls, original, *args)

    def _backward(self, original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.is_tracing() or self._graphs.captures_backward():
            return original(outputs, *args, **kwargs)
        if internals.is_transforming():
            with self._auditor.transform_pass(any(map(is_tracked_outside, flat(outputs)))):
                return original(outputs, *args, **kwargs)
        calls = self._calls
        calls.link()
        if self._passes and self._auditor.is_aside:
            self._auditor.unjudged("backward", "backward", "runs on two threads at once")
            return original(outputs, *args, **kwargs)
        before, scopes = (calls.whole_pass, calls.here.hidden), len(calls.here.scopes)
        inputs = args[3] if args[3:] else kwargs.get("inputs")
        calls.whole_pass, self._passes = not inputs, self._passes + 1
        try:
            with ExitStack() as stack:
                if self._passes == 1:
                    # A pass that builds a graph, as for a gradient penalty, is part of a loss.
                    stack.enter_context(self._pass(flat(outputs), is_whole=not args[2]))
                if self._auditor.active:
                    note_unseen(self._auditor, nodes := nodes_behind(flat(outputs)))
                    for weight in list(outdated(nodes))[:1]:
                        self._auditor.events.cast_reused(weight)
                    stack.enter_context(SharedGradients(self._auditor).following(nodes))
                    calls.notice(flat(outputs), "the loss")
                    # Each device has a backward thread of its own, and the audit has one state.
                    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                    stack.enter_context(calls.late_hooks.checking())
                result = original(outputs, *args, **kwargs)
                for gradients in list(calls.unfinished) if self._passes == 1 else ():
                    gradients.finish()
                if self._passes == 1:
                    calls.hide()
            return result
        finally:
            (calls.whole_pass, calls.here.hidden), self._passes = before, self._passes - 1
            del calls.here.scopes[scopes:]

    def _pass(self, losses: list[Any], is_whole: bool) -> Any:
        with unseen():
            values = [array(x) for x in losses if is_plain(x)]
            self.controls.see_loss(losses, self._scaling.scaler is not None)
        errors = internals.dynamo.config.suppress_errors
        if self._compiling and (
            os.environ.get("TORCHDYNAMO_DISABLE") == "1"
            or internals.dynamo.config.disable
            or errors
        ):
            self._auditor.unjudged(
                "forward", OPERATOR, "fell back silently to eager mode", self._compiling
            )
        return self._auditor.backward_pass(values, self._scaling.scaler is not None, is_whole)

    def watch(self, on: bool) -> None:
        if not (on and self._calls.is_on):
            self._calls.writes.clear()
        self._calls.is_on = on
        self._calls.late_hooks.clear()
        self._calls.collectives.in_flight = []
        if on != self._is_entered and threading.get_ident() == self._thread:
            self._is_entered = on
            self._calls.__enter__() if on else self._calls.__exit__(None, None, None)

    def close(self) -> None:
        self.watch(False)
        self._exits.close()

    def submodules(self, module: Any) -> Mapping[str, Any]:
        inner = (
            (*internals.WRAPPED, "module") if isinstance(module, _PARALLEL) else internals.WRAPPED
        )
        children = internals.children_of(module)
        return {"" if k in inner else k: x for k, x in children.items() if x is not None}

    def tensors(self, module: Any) -> Mapping[str, Any]:
        own = internals.tensors_of(module)
        return {k: x for k, x in own.items() if x is not None and not x.is_meta}

    def is_trained(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.is_leaf

    def optimized(self) -> list[Any] | None:
        groups = [group for x in self._optimizers for group in vars(x).get("param_groups", ())]
        return [x for group in groups for x in group["params"]] if groups else None

    def read(self, tensor: Any) -> Any:
        with unseen():
            return array(tensor)

    def gradient(self, tensor: Any) -> Any:
        with unseen():
            return None if tensor.grad is None else held(tensor.grad)

    def are_finite(self, tensors: Sequence[Any]) -> bool:
        """One read of each, and one wait for each device."""
        sums: dict[Any, list[Any]] = {}
        with unseen(), torch.no_grad():
            for x in map(internals.local_part, tensors):
                if x.is_floating_point() and is_plain(x):
                    sums.setdefault(x.device, []).append(x.sum(dtype=torch.float32))
            return all(math.isfinite(torch.stack(x).sum()) for x in sums.values())


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, type.__subclasses__(kind)))
