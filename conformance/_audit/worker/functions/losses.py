"""The loss functions of a framework whose functions are followed."""

from collections.abc import Mapping, Sequence
from typing import Any

from conformance._core.audit import Loss

_KINDS: dict[str, Any] = {
    "cross_entropy": "cross_entropy",
    "nll_loss": "nll",
    **dict.fromkeys(("kl_div", "kl_div_loss"), "divergence"),
    **dict.fromkeys(
        ("binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits_loss"), "logistic"
    ),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "square_error_cost"), "distance"),
}
_ORDER = (
    "input",
    "target",
    "weight",
    "ignore_index",
    "reduction",
    "soft_label",
    "axis",
    "use_softmax",
)
"""Of a cross entropy's arguments. The other losses share the first two."""


def loss_of(operator: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Loss | None:
    if not (kind := _KINDS.get(operator.rpartition(".")[2])):
        return None
    order = _ORDER if kind in ("cross_entropy", "nll") else _ORDER[:2]
    given = dict(zip(order, args, strict=False)) | dict(kwargs)
    prediction, target = (
        given.get("input", given.get("logit")),
        given.get("target", given.get("label")),
    )
    if prediction is None or target is None or not given.get("use_softmax", True):
        return None
    is_last = kind == "divergence" or (kind == "cross_entropy" and operator.startswith("paddle"))
    return Loss(
        kind=kind,
        prediction=prediction,
        target=target,
        axis=given.get("axis", -1 if is_last else 1),
        reduction=given.get("reduction", "mean"),
        ignored=given.get("ignore_index", -100),
    )
