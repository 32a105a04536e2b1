"""The audit of a Paddle script: function calls, `to_static` regions and optimizers."""

import gc
import re
import sys
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ASTStaticFunction, StaticFunction
from paddle.optimizer import Optimizer

from conformance import Auditor
from conformance_paddle._audit_call import dtype_of, read
from conformance_paddle._audit_kit import Kit, subclasses
from conformance_paddle._audit_optimizers import KNOWN, gradient_of, groups_of, plan

_RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"


def follow(auditor: Auditor) -> "Watcher":
    return Watcher(auditor)


def _argument(args: Any, kwargs: Any, place: int, name: str) -> Any:
    return args[place] if len(args) > place else kwargs.get(name)


class Watcher:
    version, module_type = paddle.__version__, paddle.nn.Layer
    level = "Paddle is followed by outermost function call, not by kernel"
    read = staticmethod(read)

    def __init__(self, auditor: Auditor) -> None:
        self._auditor, self._kit = auditor, Kit()
        self._follower = follower = auditor.follow_functions(self._kit)
        existing = (x for x in gc.get_objects() if issubclass(type(x), Optimizer))
        self._optimizers = weakref.WeakSet(existing)
        self._counts = weakref.WeakKeyDictionary[Any, dict[str, int]]()
        self._scaled = self._updating = False
        always, calls = follower.always, follower.calls
        always.add(paddle.Tensor, "backward", partial(self._backward, 2, True))
        always.add(paddle.autograd, "backward", partial(self._backward, 2, True))
        always.add(paddle, "grad", partial(self._backward, 3, False))
        always.add(paddle.Tensor, "register_hook", follower.hook)
        always.add(paddle.amp.AmpScaler, "scale", self._scale)
        calls.add(StaticFunction, "__call__", self._to_static)
        calls.add(sys.modules[_RECOMPUTE], "_recompute_without_reentrant", self._recompute)
        for name, how in (("clip_grad_norm_", "norm"), ("clip_grad_value_", "value")):
            calls.add(paddle.nn.utils, name, partial(self._clip, name, how))
        for kind in subclasses(Optimizer):
            self._follow_optimizer(kind)
        Optimizer.__init_subclass__ = classmethod(self._follow_optimizer)
        self._apply = vars(paddle.base.core.eager.PyLayer)["apply"]
        paddle.autograd.PyLayer.apply = self._apply
        calls.replace(paddle.autograd.PyLayer, "apply", self._apply, classmethod(self._py_layer))

    def watch(self, on: bool) -> None:
        self._follower.watch(on)

    def close(self) -> None:
        self._follower.close()
        del Optimizer.__init_subclass__, paddle.autograd.PyLayer.apply

    def submodules(self, module: Any) -> Mapping[str, Any]:
        if isinstance(module, paddle.DataParallel):
            return {"": module._layers}
        return {k: x for k, x in vars(module).get("_sub_layers", {}).items() if x is not None}

    def tensors(self, module: Any) -> Mapping[str, Any]:
        own = {**vars(module).get("_parameters", {}), **vars(module).get("_buffers", {})}
        return {k: x for k, x in own.items() if isinstance(x, paddle.Tensor) and x.is_leaf}

    def is_trained(self, tensor: Any) -> bool:
        return self._kit.is_trained(tensor)

    def optimized(self) -> list[Any] | None:
        groups = [group for optimizer in self._optimizers for group in groups_of(optimizer)]
        return [x for group in groups for x in group["params"]] or None

    def gradient(self, tensor: Any) -> Any:
        return None if (own := gradient_of(tensor)) is None else read(own)

    def _backward(self, place: int, whole: bool, run: Any, args: Any, kwargs: Any) -> Any:
        roots = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
        creates = not whole and bool(_argument(args, kwargs, place + 1, "create_graph"))
        retain = creates or bool(_argument(args, kwargs, place, "retain_graph"))
        real = partial(run, *args, **kwargs)
        return self._follower.backward(real, roots, retain, whole, creates, self._scaled)

    def _scale(self, run: Any, args: Any, kwargs: Any) -> Any:
        self._scaled = args[0].is_enable()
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

    def _to_static(self, run: Any, args: Any, kwargs: Any) -> Any:
        function = args[0]
        if function._property or not function._program_trans.enable_to_static:
            return run(*args, **kwargs)
        return self._follower.graph(_Region(self._auditor, function, run), args[1:], kwargs)

    def _clip(self, name: str, how: str, run: Any, args: Any, kwargs: Any) -> Any:
        order = _argument(args, kwargs, 2, "norm_type")
        if not args or not self._follower.is_outermost or order not in (None, 2):
            return run(*args, **kwargs)
        tensors = [args[0]] if isinstance(args[0], paddle.Tensor) else list(args[0])
        limit = _argument(args, kwargs, 1, "max_norm" if how == "norm" else "clip_value")
        own: Any = {how: float(limit), "dtype": dtype_of(tensors[0]) if tensors else "float32"}
        before = partial(self._auditor.rescaling, f"paddle.nn.utils.{name}", tensors, own)
        return self._follower.around(before, partial(run, tensors, *args[1:], **kwargs), True)

    def _follow_optimizer(self, kind: type, **_: Any) -> None:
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
            self._auditor.end_step()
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
        self._auditor, self._function = auditor, function
        self.run, self.eager = partial(run, function), function.dygraph_function
        self._is_whole = isinstance(function, ASTStaticFunction)
        self.compiler = f"@paddle.jit.to_static(full_graph={self._is_whole})"
        self.training = bool(function._is_train_mode())
        # A plain function names no layer, and may use any.
        layer = function.class_instance
        self.buffers = _buffers([layer] if isinstance(layer, paddle.nn.Layer) else _layers())
        self.site = auditor.site()

    def prove(self, outputs: list[Any]) -> None:
        nodes = [x.grad_fn for x in outputs if not x.stop_gradient]
        if _has_program([*nodes]) if nodes else self._is_whole:
            self._auditor.count("to_static calls that ran a static program")
        elif nodes:
            self._auditor.note(f"to_static at {self.site.source} ran in dynamic mode, not as a program")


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
