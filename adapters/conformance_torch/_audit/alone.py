"""One audited call by itself, in its own dtypes and strides. Reproducers get a copy of this."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

OPERATORS = ("call",)
Table = dict[str, Any]


def array(tensor: Any, copy: bool = False) -> Any:
    """Not by `numpy()`, after which a tensor's storage can no longer be resized."""
    own = getattr(tensor, "_local_tensor", tensor).detach()
    own = own.to_padded_tensor(0.0) if own.is_nested else own
    own = own.resolve_conj().resolve_neg() if own.layout == torch.strided else own.to_dense()
    own = torch.view_as_real(own) if own.is_complex() else own
    short = own.is_floating_point() and own.element_size() < 4
    return np.from_dlpack(own.to("cpu", torch.float32 if short else own.dtype, copy=copy))


def packed(dense: Any, layout: Table) -> Any:
    """A sparse tensor, or a nested one from its padded form."""
    if "nested" in layout:
        parts = zip(dense, layout["nested"], strict=True)
        return torch.nested.as_nested_tensor([x[tuple(map(slice, size))] for x, size in parts])
    return dense.to_sparse(layout=getattr(torch, layout["layout"]))


def native(values: Any, layout: Table, strided: bool = True) -> Any:
    dtype, own = getattr(torch, layout["dtype"]), torch.from_numpy(np.array(values, order="C"))
    own = (torch.view_as_complex(own) if dtype.is_complex else own).to(layout["device"], dtype)
    if layout["strides"] is None:
        return packed(own, layout)
    if not strided or not own.numel():
        return own
    last = sum((n - 1) * stride for n, stride in zip(own.shape, layout["strides"], strict=True))
    places = torch.arange(last + 1, device=own.device).as_strided(own.shape, layout["strides"])
    storage = own.new_zeros(last + 1)
    storage[places] = own
    return storage.as_strided(own.shape, layout["strides"]).detach()


def flat(value: Any) -> list[Any]:
    """Its tensors."""
    if isinstance(value, list | tuple):
        return [x for part in value for x in flat(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _decoded(value: Any, tensors: list[Any]) -> Any:
    if isinstance(value, list):
        return [_decoded(x, tensors) for x in value]
    if not isinstance(value, dict):
        return value
    [(kind, text)] = value.items()
    if kind == "tensor":
        return tensors[text]
    return {"float": float, "device": torch.device, "torch": vars(torch).get}[kind](text)


def execute(function: Callable[..., Any], call: Table, arrays: Table) -> Table:
    strided = call["strided"]
    tensors = [native(arrays[f"x{i}"], x, strided) for i, x in enumerate(call["inputs"])]
    wanted = [tensors[i].requires_grad_() for i in call["wanted"]]
    for i in call.get("differentiable", ()):
        tensors[i].requires_grad_()

    def forward(*given: Any) -> list[Any]:
        own = [x.clone() if i in call["written"] else x for i, x in enumerate(given)]
        named = {k: _decoded(x, own) for k, x in call["named"].items()}
        with torch.autocast(*_decoded(call.get("autocast", ["cpu", None, False]), [])):
            results = flat(function(*_decoded(call["arguments"], own), **named))
        return results + [own[i] for i in call["written"] if all(own[i] is not x for x in results)]

    if "random" in arrays:
        device = torch.device(call["inputs"][0]["device"])
        owner = torch if device.type == "cpu" else torch.get_device_module(device)
        owner.set_rng_state(torch.from_numpy(np.array(arrays["random"])))
    with torch.set_grad_enabled(bool(wanted) or "differentiable" in call):
        recomputed = call.get("checkpoint")
        outputs = (
            checkpoint(forward, *tensors, use_reentrant=False) if recomputed else forward(*tensors)
        )
    if not wanted:
        return {f"y{i}": array(x) for i, x in enumerate(outputs)}
    for i, tensor in enumerate(tensors):
        if f"later{i}" in arrays:
            tensor.data.copy_(native(arrays[f"later{i}"], call["inputs"][i], False))
    ends = [i for i in range(len(outputs)) if f"dy{i}" in arrays]
    given = [native(arrays[f"dy{i}"], call["gradients"][i], strided) for i in ends]
    found = torch.autograd.grad([outputs[i] for i in ends], wanted, given, allow_unused=True)
    pairs = zip(call["wanted"], found, wanted, strict=True)
    return {f"d{i}": array(torch.zeros_like(own) if x is None else x) for i, x, own in pairs}


def prepare(call: Table) -> Callable[[Table], Table]:
    """The function is one of ATen's, unless the script defines `FUNCTION`."""
    name, _, overload = call["function"].partition(".")
    function = globals().get("FUNCTION") or getattr(getattr(torch.ops.aten, name), overload)
    return lambda arrays: execute(function, call, arrays)
