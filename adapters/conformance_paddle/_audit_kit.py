"""Paddle's functions, tensors and modes, as the audit needs them to follow calls."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from conformance_paddle import _audit_call, _audit_table, _internals
from conformance_paddle._audit_call import dtype_of

_OPERATORS = re.compile(
    "__([ri]?(add|sub|mul|div|truediv|floordiv|pow|mod|matmul|and|or|xor)"
    "|[gl][te]|eq|ne|neg|pos|abs|invert|[gs]etitem)__|_new_shared_tensor"
)
_NO_ARITHMETIC = re.compile(
    r"(is_|get_|set_(?!value)|enable_|disable_|monkey_|clear_|use_|async_|in_dyn).*|backward|grad"
    "|gradient|register_hook|retain_grads|requires_grad_|detach_|numpy|item|tolist|value|dim|stride"
    "|ndimension|element_size|data_ptr|rows|apply_?|save|load|summary|flops|batch|autocast|[fi]info"
    "|(manual_)?seed|.*_init|.*dlpack|create_.*|reconstruct_from_|resize_|check_shape|pin_memory"
)
_NOT_BY_ITSELF = re.compile(
    r"(c|mp|p|global|partial|share|memcpy|sync|dist|moe)_.*|.*(all_(gather|reduce|to_all)|_v2).*"
    "|barrier|broadcast_?|reduce_?|reduce_scatter|run_program|print|data|fetch|assert|.*_grad_?"
    "|coalesce_tensor_?|check_finite_and_unscale_|update_loss_scaling_|accuracy|auc"
)
"""Kernels that talk to other ranks, keep metrics, or have other effects."""
_F = "paddle.nn.functional"
_KERNELS = ("_C_ops", "_legacy_C_ops")
_WIDER = dict.fromkeys(("float16", "bfloat16", "float32"), "float64") | {"complex64": "complex128"}
_PLACES = (core.Place, core.CPUPlace, core.CUDAPlace, core.CUDAPinnedPlace)


def _clip_by_norm(x: Any, limit: float) -> Any:
    return x * limit / x.square().sum().sqrt().clip(limit)


def _log_loss(input: Any, label: Any, epsilon: float = 1e-4, name: Any = None) -> Any:
    return -label * (input + epsilon).log() - (1 - label) * (1 - input + epsilon).log()


_WITHOUT_FLOAT64 = {"paddle._C_ops.clip_by_norm": _clip_by_norm, f"{_F}.log_loss": _log_loss}


class Kit:
    package, reproducer = "paddle", _audit_call.__name__
    tensor_type, module_type = paddle.Tensor, paddle.nn.Layer
    parameter_type = paddle.base.framework.EagerParamBase
    sequences = (type(paddle.empty([0]).shape),)
    plain = (paddle.dtype, core.VarDesc.VarType, *_PLACES)
    signatures, defaults = _audit_table.SIGNATURES, _audit_table.DEFAULTS
    conventions, listed_as = _audit_table.CONVENTIONS, _audit_table.LISTED_AS
    results = _audit_table.RESULTS
    read, make = staticmethod(_audit_call.read), staticmethod(_audit_call.make)
    gradients = staticmethod(_audit_call.gradients)
    is_eager, records = staticmethod(paddle.in_dynamic_mode), staticmethod(paddle.is_grad_enabled)

    def functions(self) -> Iterator[tuple[Any, str, str]]:
        owners = {_F: paddle.nn.functional, "paddle": paddle, "paddle.Tensor": paddle.Tensor}
        owners |= {f"paddle.{x}": getattr(paddle, x) for x in ("linalg", "fft", *_KERNELS)}
        names: dict[int, str] = {}
        for title, owner in owners.items():
            left_out = _NOT_BY_ITSELF if title.endswith(_KERNELS) else _NO_ARITHMETIC
            for name, x in list(vars(owner).items()):
                private = name[0] == "_"
                wanted = _OPERATORS.fullmatch(name) if private else not left_out.fullmatch(name)
                if wanted and callable(x) and inspect.isroutine(x):
                    own = f"{title}.{name}"
                    yield (
                        owner,
                        name,
                        own if owner is paddle.Tensor else names.setdefault(id(x), own),
                    )
        # The convolution layers call this, and not the public functions.
        yield paddle.nn.functional.conv, "_conv_nd", f"{_F}.conv._conv_nd"

    def form(self, tensor: Any) -> tuple[str, str, list[int] | None, bool]:
        device = f"gpu:{tensor.place.gpu_device_id()}" if tensor.place.is_gpu_place() else "cpu"
        strided = (
            tensor.is_dense() and _internals.is_initialized(tensor) and not tensor.is_contiguous()
        )
        strides = list(tensor.strides) if strided and min(tensor.strides) >= 0 else None
        return dtype_of(tensor), device, strides, self.is_trained(tensor)

    def write(self, tensor: Any, array: Any) -> None:
        place = _internals.place_of(self.form(tensor)[1])
        tensor.get_tensor().set(_audit_call.encoded(array, dtype_of(tensor)), place)

    def shares_memory(self, a: Any, b: Any) -> bool:
        return a is b or _internals.shares_memory(a, b)

    def is_trained(self, tensor: Any) -> bool:
        return not tensor.stop_gradient and bool(re.search("float|complex", dtype_of(tensor)))

    def slopes(self, output: Any, given: Any, inputs: list[Any]) -> list[Any]:
        return list(paddle.grad([output], inputs, [given], retain_graph=True, allow_unused=True))

    def widened(self, argument: Any) -> Any:
        if isinstance(argument, str | paddle.dtype | type):
            name = getattr(argument, "__name__", None) or str(argument).rpartition(".")[2]
            if name in _WIDER:
                return _WIDER[name] if isinstance(argument, str) else getattr(paddle, _WIDER[name])
        return paddle.CPUPlace() if isinstance(argument, _PLACES) else argument

    def in_float64(self, operator: str, function: Any) -> Any:
        if operator in _WITHOUT_FLOAT64:
            return _WITHOUT_FLOAT64[operator]
        if not operator.rpartition(".")[0].endswith(_KERNELS):
            return function
        # A kernel is handed its settings in float32, which shows in 1 - beta.
        return lambda *args, **kwargs: function(*map(_as_float32, args), **kwargs)

    def node(self, tensor: Any) -> Any:
        return tensor.grad_fn

    def inputs_of(self, node: Any) -> list[Any]:
        return [x for x in node.next_functions if x is not None]

    def hook(self, tensor: Any, see: Callable[[Any], None]) -> Callable[[], Any]:
        return _internals.add_hook(tensor, see)

    def random_state(self) -> tuple[Any, Any]:
        generators = [core.default_cpu_generator()]
        if (device := paddle.get_device()).startswith("gpu"):
            generators.append(core.default_cuda_generator(int(device.partition(":")[2])))
        states = [(x, x.get_state()) for x in generators]
        return states, [x.__getstate__() for _, x in states]

    def set_random_state(self, state: Any) -> None:
        for generator, own in state:
            generator.set_state(own)

    def draws_once(self, operator: str, args: Any, kwargs: Any) -> bool:
        return False

    def autocast(self) -> tuple[Any, ...] | None:
        own = _internals.autocast()
        return None if own[1] == core.AmpLevel.O0 else own

    @contextmanager
    def modes(self, records: bool, autocast: Any) -> Iterator[None]:
        before = _internals.autocast()
        _internals.set_autocast(*autocast or ("float32", core.AmpLevel.O0, *before[2:]))
        try:
            with paddle.set_grad_enabled(records):
                yield
        finally:
            _internals.set_autocast(*before)


def _as_float32(x: Any) -> Any:
    return float(np.float32(x)) if isinstance(x, float) else x
