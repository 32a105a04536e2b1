"""OneFlow's functions, tensors and modes, as the audit needs them to follow calls."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import oneflow as flow

from conformance_oneflow import _audit_call, _audit_table, _internals

_register_hook = flow.Tensor.register_hook
"""Taken before the audit wraps it, which is for the script's own hooks."""
_OPERATORS = re.compile(
    "__([ri]?(add|sub|mul|truediv|floordiv|pow|mod|matmul|and|or|xor)"
    "|[gl][te]|eq|ne|neg|abs|invert|[gs]etitem)__"
)
_NO_ARITHMETIC = re.compile(
    r"(is_|get_|set_|clear_|check_|comm_|local_|convert_|distributed_).*|.*(global|consistent).*"
    "|dispatch_(?!.*_update$).*|.*(seed|dlpack|buffer|deprecate|decorator|numpy).*|backward|item"
    "|register_hook|retain_grad|requires_grad_|tolist|size|dim|ndimension|nelement|numel|stride"
    "|storage_offset|element_size|pin_memory|to_local|send|recv|save|load|Generator|script|ignore"
    "|dtypes|[fi]info|assign_local_tensor"
)
_DRAWS = re.compile(r"rand|rrelu|gumbel|bernoulli|multinomial|(normal|uniform|exponential)_?$")
_RECURRENT = re.compile("lstm|gru|rnn_(tanh|relu)")
_F = "oneflow.nn.functional"


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]


class Kit:
    package, reproducer = "oneflow", _audit_call.__name__
    tensor_type, parameter_type, module_type = flow.Tensor, flow.nn.Parameter, flow.nn.Module
    sequences = (_internals.native().TensorTuple, flow.Size)
    plain = (flow.dtype, flow.device, _internals.native().one.OpExpr, _internals.native().Generator)
    signatures, defaults = _audit_table.SIGNATURES, _audit_table.DEFAULTS
    conventions, listed_as = _audit_table.CONVENTIONS, _audit_table.LISTED_AS
    results = _audit_table.RESULTS
    read, make = staticmethod(_audit_call.read), staticmethod(_audit_call.make)
    gradients, records = staticmethod(_audit_call.gradients), staticmethod(flow.is_grad_enabled)

    def functions(self) -> Iterator[tuple[Any, str, str]]:
        owners = {_F: flow.nn.functional, "oneflow": flow, "oneflow.Tensor": flow.Tensor}
        owners |= {"oneflow.linalg": flow.linalg, "oneflow._C": _internals.kernels()}
        for title, owner in owners.items():
            for name, x in list(vars(owner).items()):
                private = name[0] == "_"
                wanted = (
                    _OPERATORS.fullmatch(name) if private else not _NO_ARITHMETIC.fullmatch(name)
                )
                if wanted and callable(x) and inspect.isroutine(x):
                    yield owner, name, f"{title}.{name}"

    def is_eager(self) -> bool:
        return not _internals.native().lazy_mode.is_enabled()

    def form(self, tensor: Any) -> tuple[str, str, list[int] | None, bool]:
        local = not tensor.is_global
        device = str(tensor.device) if local and tensor.is_cuda else "cpu"
        strides = list(tensor.stride()) if local and not tensor.is_contiguous() else None
        return dtype_of(tensor), device, strides, tensor.requires_grad

    def write(self, tensor: Any, values: Any) -> None:
        with flow.no_grad():
            tensor.data.copy_(self.make(values, dtype_of(tensor), str(tensor.device), None, False))

    def shares_memory(self, a: Any, b: Any) -> bool:
        """OneFlow does not tell. A view then gets a rounding of its own in simulated runs."""
        return a is b

    def is_trained(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def slopes(self, output: Any, given: Any, inputs: list[Any]) -> list[Any]:
        return list(flow.autograd.grad([output], inputs, [given], retain_graph=True))

    def widened(self, argument: Any) -> Any:
        if isinstance(argument, flow.dtype) and argument.is_floating_point:
            return flow.float64
        return flow.device("cpu") if isinstance(argument, flow.device) else argument

    def in_float64(self, operator: str, function: Any) -> Any:
        return function

    def node(self, tensor: Any) -> Any:
        return tensor.grad_fn

    def inputs_of(self, node: Any) -> list[Any]:
        return [x for x in node.next_functions if x is not None]

    def hook(self, tensor: Any, see: Callable[[Any], None]) -> None:
        _register_hook(tensor, see)

    def random_state(self) -> tuple[Any, Any]:
        """A generator's state lacks its place in the sequence, so none is ever put back."""
        return None, None

    def set_random_state(self, state: Any) -> None:
        pass

    def draws_once(self, operator: str, args: Any, kwargs: Any) -> bool:
        name, values = operator.rpartition(".")[2], (*args, *kwargs.values())
        if "dropout" in name:
            given = dict(zip(("x", "p", "training"), args, strict=False)) | kwargs
            return bool(given.get("p", 0.5) and given.get("training", given.get("train", True)))
        if _RECURRENT.fullmatch(name):  # Its only float is the rate of dropout.
            return any(isinstance(x, float) and x > 0 for x in values)
        return bool(_DRAWS.search(name))

    def autocast(self) -> tuple[Any, ...] | None:
        if not flow.is_autocast_enabled():
            return None
        device = "cuda" if flow.cuda.is_available() else "cpu"
        dtype = flow.get_autocast_gpu_dtype() if device == "cuda" else flow.get_autocast_cpu_dtype()
        return str(dtype).rpartition(".")[2], device, dtype

    @contextmanager
    def modes(self, records: bool, autocast: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(flow.enable_grad() if records else flow.no_grad())
            if own := autocast or self.autocast():
                stack.enter_context(flow.autocast(*own[1:], enabled=bool(autocast)))
            yield
