"""Paddle's optimizers as the reference's rules."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import SGD, Adam, AdamW, Momentum
from paddle.regularizer import L2Decay

from conformance import Weight
from conformance_paddle import _internals
from conformance_paddle._audit_call import dtype_of, read

KNOWN = (SGD, Momentum, Adam, AdamW)
_STATE = {Momentum: ("velocity",), Adam: ("moment1", "moment2"), AdamW: ("moment1", "moment2")}
_OF_GROUPS = {"params", "learning_rate", "weight_decay", "grad_clip", "beta1", "beta2", "epsilon"}
_UNCOUNTABLE = 10**9


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    own = _internals.parameter_groups(optimizer)
    return own if own and isinstance(own[0], dict) else [{"params": own}]


def gradient_of(parameter: Any) -> Any:
    main = getattr(parameter, "main_grad", None)
    return _internals.stored_gradient(parameter) if main is None else main


def plan(optimizer: Any, counts: dict[str, int]) -> tuple[list[Weight], dict[str, float] | None]:
    """The weights and their clipping. `counts` has each parameter's steps, where known."""
    groups = groups_of(optimizer)
    pairs = [(x, group) for group in groups for x in group["params"] if not x.stop_gradient]
    pairs = [(x, group) for x, group in pairs if gradient_of(x) is not None]
    clips = [group.get("grad_clip", _internals.clipping_of(optimizer)) for group in groups]
    clipping = _clipping(clips, [x for x, _ in pairs])
    skipped = _internals.found_overflow(optimizer)
    known = clipping is not None and (skipped is None or not skipped)
    kind = next((x for x in reversed(KNOWN) if known and isinstance(optimizer, x)), None)
    weights = [
        Weight(
            tensor=x,
            dtype="float32" if _has_master(optimizer, x) else dtype_of(x),
            rule=_rule(optimizer, kind, x, group, counts) if kind else None,
            read=partial(_read, optimizer, x, _STATE.get(kind, ("velocity",))),
            factor=_internals.gradient_factor(optimizer),
        )
        for x, group in pairs
    ]
    if clipping and not all(x.rule for x in weights):
        weights = [replace(x, rule=None) for x in weights]
    return weights, clipping or None


def _clipping(clips: list[Any], parameters: list[Any]) -> dict[str, float] | None:
    """None for what the reference cannot express."""
    if not any(clips):
        return {}
    if len(clips) > 1 or not all(getattr(x, "need_clip", True) for x in parameters):
        return None
    if type(clip := clips[0]) is paddle.nn.ClipGradByGlobalNorm:
        return {"norm": clip.clip_norm, "exact": True}
    symmetric = type(clip) is paddle.nn.ClipGradByValue and clip.min == -clip.max
    return {"value": clip.max} if symmetric else None


def _has_master(optimizer: Any, parameter: Any) -> bool:
    return _internals.keeps_masters(optimizer) and dtype_of(parameter).endswith("16")


def _master(optimizer: Any, parameter: Any) -> Any:
    return _internals.master_weights(optimizer).get(parameter.name, parameter)


def _state(optimizer: Any, parameter: Any, name: str) -> Any:
    """What was loaded stays in a holder until the first step."""
    key = _master(optimizer, parameter).name
    own = _internals.accumulators(optimizer).get(name, {}).get(key)
    own = _internals.loaded_accumulators(optimizer).get(f"{key}_{name}_0") if own is None else own
    return read(own) if isinstance(own, paddle.Tensor) else own


def _read(optimizer: Any, parameter: Any, names: tuple[str, ...]) -> list[Any]:
    weight, gradient = read(_master(optimizer, parameter)), gradient_of(parameter)
    state = [_state(optimizer, parameter, name) for name in names]
    found = (None if gradient is None else read(gradient), *state)
    return [weight, *(np.zeros_like(weight) if x is None else x for x in found)]


def _decay(own: Any) -> float | None:
    if isinstance(own, L2Decay):
        return float(_internals.coefficient_of(own))
    return float(own or 0) if isinstance(own, float | int | None) else None


def _rule(
    optimizer: Any, kind: Any, parameter: Any, group: dict[str, Any], counts: dict[str, int]
) -> dict[str, Any] | None:
    defaults = _internals.defaults_of(optimizer)
    if _internals.is_variant(optimizer) or gradient_of(parameter).is_selected_rows():
        return None
    if group.keys() - _OF_GROUPS - defaults.keys() or group.get("lazy_mode"):
        return None
    own = getattr(parameter, "regularizer", None)
    rate = optimizer.get_lr() * (getattr(parameter, "optimize_attr", None) or {}).get(
        "learning_rate", 1
    )
    if kind is AdamW:
        wanted = _internals.decay_filter(optimizer) or (lambda _: True)
        decay = _decay(group.get("weight_decay", defaults["weight_decay"]))
        decay = None if own else decay if wanted(parameter.name) else 0.0
        rate *= ratio(parameter) if (ratio := _internals.rate_ratio(optimizer)) else 1.0
    elif kind is Momentum and own is None and not optimizer.regularization:
        decay = float(group.get("regularization_coeff", defaults["regularization_coeff"]))
    else:
        decay = _decay(optimizer.regularization if own is None else own)
    if decay is None or not isinstance(rate, float | int):
        return None
    rule = {"learning_rate": float(rate), "weight_decay": decay}
    own = defaults | group
    if kind is SGD:
        return rule | {"name": "sgd", "count": 0, "momentum": 0.0}
    if kind is Momentum:
        more = {"momentum": float(own["momentum"]), "nesterov": own["use_nesterov"]}
        return rule | {"name": "sgd", "count": 1, **more}
    first, second, eps = (float(own[x]) for x in ("beta1", "beta2", "epsilon"))
    count = counts.get(parameter.name, next(_counts(optimizer, parameter, first, second), 0))
    counts[parameter.name] = count + 1
    more = {"beta1": first, "beta2": second, "eps": eps, "decoupled": kind is AdamW}
    return rule | {"name": "adam", "count": count, **more}


def _counts(optimizer: Any, parameter: Any, *betas: float) -> Iterator[int]:
    """Paddle keeps no count, only each beta to the power of the next one."""
    number, beta = max(enumerate(betas, 1), key=lambda x: x[1])
    if (power := _state(optimizer, parameter, f"beta{number}_pow_acc")) is not None:
        value = float(np.ravel(power)[0])
        logarithm = math.log(np.array(beta, power.dtype)) if beta else 0.0
        yield round(math.log(value) / logarithm) - 1 if value > 0 and logarithm else _UNCOUNTABLE
