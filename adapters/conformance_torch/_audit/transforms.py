"""Custom functions under `torch.func`, whose wrapped tensors have no graph that can be followed."""

from collections.abc import Callable
from typing import Any

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import flat
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.functions import apply_function
from conformance_torch._audit.tensors import same_draws, unseen


def apply_under_transform(calls: Calls, kind: Any, apply: Callable[..., Any], *args: Any) -> Any:
    """After the script's call, the function is judged on plain copies, with random gradients."""
    result = apply(*args)
    if not calls.auditor.active or calls.here.hidden:
        return result
    with internals.outside_transforms():
        with unseen():
            copies = [_plain(x) if torch.is_tensor(x) else x for x in args]
        if trained := [x for x in flat(copies) if x.requires_grad]:
            with calls.auditor.unchanged(kind, args), same_draws(trained[0].device):
                _differentiate(calls, kind, apply, copies, trained)
    return result


def is_tracked_outside(tensor: Any) -> bool:
    """By the script's own autograd, outside all transforms."""
    while internals.is_wrapped(tensor):
        tensor = internals.unwrapped(tensor)
    return bool(tensor.requires_grad)


def _plain(tensor: Any) -> Any:
    """Under `vmap`, of the first sample."""
    is_trained, indices = tensor.requires_grad, []
    while internals.is_wrapped(tensor):
        if internals.is_batched(tensor):
            indices.append(internals.batch_axis(tensor))
        tensor = internals.unwrapped(tensor)
        is_trained = is_trained or tensor.requires_grad
    for axis in reversed(indices):
        tensor = tensor.detach().select(axis, 0)
    with torch.enable_grad():
        return tensor.detach().requires_grad_(is_trained).clone()


def _differentiate(calls: Calls, kind: Any, apply: Any, copies: list[Any], trained: Any) -> None:
    with torch.enable_grad():
        outputs = [x for x in flat(apply_function(calls, kind, apply, *copies)) if x.requires_grad]
    with unseen():
        given = tuple(torch.randn_like(x) for x in outputs)
    if outputs:
        options = {"allow_unreachable": True, "accumulate_grad": False}
        internals.run_backward(tuple(outputs), given, False, False, tuple(trained), **options)
