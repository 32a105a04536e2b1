"""The loss functions of `torch.nn.functional`, known by the first operator that each calls.

Wrapping them would hide them from TorchScript and the compiler.
"""

import traceback
from typing import Any

from conformance import Loss

_FIRST = {
    "cross_entropy": ("cross_entropy", "_log_softmax"),
    "nll_loss": ("nll", "nll_loss_forward", "nll_loss2d_forward"),
    "kl_div": ("divergence", "xlogy", "exp"),
    "binary_cross_entropy_with_logits": ("logistic", "binary_cross_entropy_with_logits"),
    "mse_loss": ("distance", "mse_loss"),
    "smooth_l1_loss": ("distance", "smooth_l1_loss"),
    "huber_loss": ("distance", "huber_loss"),
    "l1_loss": ("distance", "abs"),
}
"""By function: its kind, and those operators."""
_OPERATORS = {name for _, *names in _FIRST.values() for name in names}
_BETWEEN = ("conformance", "torch._")


def loss_around(operator: Any) -> Loss | None:
    if (name := operator.overloadpacket.__name__) not in _OPERATORS:
        return None
    frames = ((x, str(x.f_globals.get("__name__"))) for x, _ in traceback.walk_stack(None))
    frame, module = next((x for x in frames if not x[1].startswith(_BETWEEN)), (None, ""))
    if not frame or module != "torch.nn.functional":
        return None
    kind, *first = _FIRST.get(frame.f_code.co_name, ("",))
    if name not in first:
        return None
    given: Any = {**frame.f_locals, "kind": kind}
    return Loss(
        kind=given["kind"],
        prediction=given["input"],
        target=given["target"],
        axis=-1 if kind == "divergence" else 1,
        reduction=given["reduction"],
        ignored=given.get("ignore_index", -100),
    )
