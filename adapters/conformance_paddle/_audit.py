"""The audit of a Paddle script: function calls, `to_static` regions and optimizers."""

import gc
import math
import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ASTStaticFunction, StaticFunction
from paddle.optimizer import Optimizer

from conformance import Auditor
from conformance_paddle import _internals
from conformance_paddle._audit_call import read
from conformance_paddle._audit_controls import Controls
from conformance_paddle._audit_kit import Kit
from conformance_paddle._audit_optimizers import KNOWN, gradient_of, groups_of, plan

_RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"
_GRADIENT = re.compile(r"_grad\b")
"""In the text of a program that trains."""


def follow(auditor: Auditor) -> "Watcher":
    return Watcher(auditor)


def kit() -> Kit:
    return Kit()


class Watcher:
    version, module_type = paddle.__version__, paddle.nn.Layer
    level = "Paddle is followed by outermost function call, not by kernel"
    read = staticmethod(read)

    def __init__(self, auditor: Auditor) -> None:
        self._auditor, self._kit = auditor, Kit()
        self._follower = follower = auditor.follow_functions(self._kit)
        self.controls, self.modules = Controls(follower), follower.modules(paddle.nn.Linear)
        existing = (x for x in gc.get_objects() if issubclass(type(x), Optimizer))
        self._optimizers = weakref.WeakSet(existing)
        self._counts = weakref.WeakKeyDictionary[Any, dict[str, int]]()
        self._trains: dict[Any, bool] = {}
        self._updating = False
        always, calls = follower.always, follower.calls
        always.add(paddle.Tensor, "backward", self._backward)
        always.add(paddle.autograd, "backward", follower.backward)
        always.add(paddle, "grad", follower.grad)
        always.add(paddle.Tensor, "register_hook", follower.hook)
        always.add(paddle.amp.AmpScaler, "scale", self._scale)
        always.add(paddle.static.Executor, "run", self._execute)
        calls.add(paddle, "save", self._transfer)
        calls.add(self._kit.parameter_type, "__deepcopy__", self._transfer)
        for name in ("set_state_dict", "set_dict", "load_dict"):
            calls.add(paddle.nn.Layer, name, self._transfer)
        calls.add(StaticFunction, "__call__", self._to_static)
        calls.add(sys.modules[_RECOMPUTE], _internals.RECOMPUTE_BY_HOOKS, self._recompute)
        follower.follow_clipping(paddle.nn.utils)
        follower.follow_schedules(paddle.optimizer.lr.LRScheduler)
        follower.follow_loaders(_internals.fetcher())
        follower.follow_subclasses(Optimizer, self._follow_optimizer)
        self._apply = vars(paddle.base.core.eager.PyLayer)["apply"]
        paddle.autograd.PyLayer.apply = self._apply
        calls.add_to_class(paddle.autograd.PyLayer, "apply", self._py_layer)

    def watch(self, on: bool) -> None:
        self._follower.watch(on)

    def close(self) -> None:
        self._follower.close()
        del paddle.autograd.PyLayer.apply

    def submodules(self, module: Any) -> Mapping[str, Any]:
        if isinstance(module, paddle.DataParallel):
            return {"": _internals.replicated(module)}
        return {k: x for k, x in _internals.children_of(module).items() if x is not None}

    def tensors(self, module: Any) -> Mapping[str, Any]:
        own = _internals.tensors_of(module)
        return {k: x for k, x in own.items() if isinstance(x, paddle.Tensor) and x.is_leaf}

    def is_trained(self, tensor: Any) -> bool:
        return self._kit.is_trained(tensor)

    def optimized(self) -> list[Any] | None:
        groups = [group for optimizer in self._optimizers for group in groups_of(optimizer)]
        return [x for group in groups for x in group["params"]] or None

    def gradient(self, tensor: Any) -> Any:
        return None if (own := gradient_of(tensor)) is None else read(own)

    def are_finite(self, tensors: Sequence[Any]) -> bool:
        with paddle.no_grad():
            return math.isfinite(float(paddle.add_n([x.sum(dtype="float32") for x in tensors])))

    def _transfer(self, run: Any, args: Any, kwargs: Any) -> Any:
        """It saves, loads or copies parameters, by calls that look like the start of a step."""
        with self._follower.inside():
            return run(*args, **kwargs)

    def _backward(self, run: Any, args: Any, kwargs: Any) -> Any:
        self.controls.see_loss(args[0])
        return self._follower.backward(run, args, kwargs)

    def _scale(self, run: Any, args: Any, kwargs: Any) -> Any:
        self._follower.scaled = args[0].is_enable()
        return run(*args, **kwargs)

    def _py_layer(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            return self._apply.__get__(None, kind)(*args, **kwargs)

        follower = self._follower
        if kind.__module__ != _RECOMPUTE:
            return follower.function(kind, apply, args, kwargs)
        if follower.recording:
            raise NotImplementedError("it uses recompute")
        return follower.transparent(
            partial(self._recompute, partial(apply, kind), args, kwargs), args
        )

    def _recompute(self, run: Any, args: Any, kwargs: Any) -> Any:
        if self._follower.is_outermost and self._follower.is_audited(True):
            args = self._follower.checkpoint("recompute", args[0]), *args[1:]
        return run(*args, **kwargs)

    def _execute(self, run: Any, args: Any, kwargs: Any) -> Any:
        program = (
            next(iter(args[1:]), kwargs.get("program")) or paddle.static.default_main_program()
        )
        if program not in self._trains:
            self._trains[program] = bool(_GRADIENT.search(str(_internals.program_in(program))))
        if not self._trains[program]:
            return run(*args, **kwargs)
        return self._follower.opaque("Executor.run", partial(run, *args, **kwargs), True)

    def _to_static(self, run: Any, args: Any, kwargs: Any) -> Any:
        function = args[0]
        if not _internals.is_compiling(function):
            return run(*args, **kwargs)
        return self._follower.graph(_Region(self._auditor, function, run), args[1:], kwargs)

    def _follow_optimizer(self, kind: type) -> None:
        for name in ("step", "minimize"):
            self._follower.always.add(kind, name, self._step)
        for name in ("__init__", "set_state_dict"):
            self._follower.always.add(kind, name, self._renew)

    def _renew(self, run: Any, args: Any, kwargs: Any) -> Any:
        self._optimizers.add(args[0])
        self._counts.pop(args[0], None)
        return run(*args, **kwargs)

    def _step(self, run: Any, args: Any, kwargs: Any) -> Any:
        optimizer, real = args[0], partial(run, *args, **kwargs)
        if self._updating or not self._follower.is_outermost:
            return real()
        self._updating = True
        try:
            if self._follower.calls.on and not self._follower.recording:
                result = self._update(optimizer, real)
            else:
                self._counts.pop(optimizer, None)
                result = real()
        finally:
            self._updating = False
        with self._follower.inside():
            parameters = [x for group in groups_of(optimizer) for x in group["params"]]
            self._auditor.end_step(optimizer, parameters)
        return result

    def _update(self, optimizer: Any, real: Any) -> Any:
        with self._follower.inside():
            weights, clipping = plan(optimizer, self._counts.setdefault(optimizer, {}))
        certain, name = type(optimizer) in KNOWN, type(optimizer).__name__
        before = partial(self._auditor.update, name, weights, clipping, certain)
        return self._follower.around(before, real, certain and all(x.rule for x in weights))


class _Region:
    operator = "to_static"

    def __init__(self, auditor: Auditor, function: Any, run: Any) -> None:
        self._auditor = auditor
        self.run, self.eager = partial(run, function), function.dygraph_function
        self._is_whole = isinstance(function, ASTStaticFunction)
        self.compiler = f"@paddle.jit.to_static(full_graph={self._is_whole})"
        self.training = bool(_internals.is_training(function))
        # A plain function names no layer, and may use any.
        layer = function.class_instance
        self.buffers = _buffers([layer] if isinstance(layer, paddle.nn.Layer) else _layers())
        self.site = auditor.site()

    def prove(self, outputs: list[Any]) -> None:
        nodes = [x.grad_fn for x in outputs if not x.stop_gradient]
        if _has_program([*nodes]) if nodes else self._is_whole:
            self._auditor.count("to_static calls that ran a static program")
        elif nodes:
            self._auditor.note(
                f"to_static at {self.site.source} ran in dynamic mode, not as a program"
            )


def _layers() -> list[Any]:
    return [x for x in gc.get_objects() if issubclass(type(x), paddle.nn.Layer)]


def _buffers(layers: list[Any]) -> list[Any]:
    """Batch norm's statistics are parameters that need no gradient."""
    own = (x for layer in layers for x in (*layer.parameters(), *layer.buffers()))
    return list(
        {id(x): x for x in own if isinstance(x, paddle.Tensor) and x.stop_gradient}.values()
    )


def _has_program(nodes: list[Any]) -> bool:
    seen: dict[int, Any] = {}
    while nodes:
        if (node := nodes.pop()) is not None and id(node) not in seen:
            if re.search("run_?program|dy2st", node.name().lower()):
                return True
            seen[id(node)] = node
            nodes += node.next_functions
    return False
