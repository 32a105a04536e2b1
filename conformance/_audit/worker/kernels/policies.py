"""Formulas of the losses that train a policy on sampled tokens, each with an advantage."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from conformance._audit.worker.kernels.formula import (
    Formula,
    Signature,
    Tensor,
    as_rows,
    linear,
    log_softmax,
    ones_where,
    picked,
    total,
)

_DUAL_CLIP = 3.0
"""The usual bound on the ratio where the advantage is negative (Ye et al., arXiv 1912.09729)."""


@dataclass(frozen=True)
class _Sample:
    """Each is [sequences, tokens], or is broadcast to that."""

    scores: Tensor
    """The tokens' log-probabilities."""
    ratio: Tensor
    """To those of the policy that drew them."""
    gain: Tensor


def _clipped(s: Signature, x: _Sample) -> tuple[Tensor, Tensor]:
    """PPO's terms, and where they are clipped."""
    low, high = s.number("eps.*low|^eps(ilon)?$"), s.number("eps.*high|^eps(ilon)?$")
    bounded, ratio = (
        x.ratio.clip(1 - low, 1 + high),
        x.ratio.clip(None, s.number("delta", math.inf)),
    )
    is_lower = ones_where(bounded * x.gain < ratio * x.gain, ratio)
    is_clipped = ones_where(bounded * x.gain < x.ratio * x.gain, ratio)
    return -x.gain * (is_lower * bounded + (1 - is_lower) * ratio), is_clipped


def _capped_weight(s: Signature, x: _Sample) -> tuple[Tensor, Tensor]:
    """CISPO: the capped ratio is a constant weight."""
    cap = s.number("eps.*high")
    is_clipped = ones_where(x.ratio > cap, x.ratio) * ones_where(x.gain > 0, x.ratio)
    return -x.gain * x.ratio.detach().clip(None, cap) * x.scores, is_clipped


def _gated(s: Signature, x: _Sample) -> tuple[Tensor, Tensor]:
    """SAPO: a sigmoid in place of the clip."""
    is_good = ones_where(x.gain > 0, x.ratio)
    slope = is_good * s.number("temperature_pos") + (1 - is_good) * s.number("temperature_neg")
    return -x.gain * 4 / slope * (slope * (x.ratio - 1)).sigmoid(), 0 * x.ratio


def _unclipped(_: Signature, x: _Sample) -> tuple[Tensor, Tensor]:
    return -x.gain * x.scores, 0 * x.ratio


def _mean_of_tokens(terms: Tensor, mask: Tensor) -> Tensor:
    return (terms * mask).sum() / mask.sum().clip(1, None)


def _by_sequence(terms: Tensor, mask: Tensor) -> Tensor:
    return total(terms * mask) / total(mask).clip(1, None)


def _reductions(s: Signature) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
    """One that counts masked tokens must be asked for by a setting, as it is also a mistake."""
    if math.prod(s.output) > 1:
        yield lambda terms, mask: terms * mask
        return
    yield _mean_of_tokens
    yield lambda terms, mask: _by_sequence(terms, mask).mean()
    if count := s.number("num_items"):
        yield lambda terms, mask: (terms * mask).sum() / count
    if s.is_set("^dr_"):
        length = s.number("max.*length", s.others[0][1])
        yield lambda terms, mask: (terms * mask).sum() / (mask.shape[0] * length)
    if s.is_set("luspo"):
        yield lambda terms, mask: (terms * mask * total(mask)).mean()


def _policy(s: Signature, objective: Any, reduce: Any, has_old: bool, *tensors: Tensor) -> Any:
    """The loss, the divergence from a trusted policy, and the share of clipped tokens.

    The floats are the logits, any old and trusted log-probabilities, the advantages, and any
    weights of the terms. The others are the tokens and any mask.
    """
    (logits, *floats), (tokens, *masks) = tensors[: len(s.floats)], tensors[len(s.floats) :]
    count = s.floats.index(s.floats[0][:1]) - 1
    earlier, (gain, *weights) = (
        floats[:count],
        (x.reshape([len(tokens), -1]) for x in floats[count:]),
    )
    scores = log_softmax(as_rows(logits[:, :-1]) / s.number("^temperature", 1))
    own = picked(scores, tokens).reshape(list(tokens.shape))
    mask = masks[0].to(own.dtype) if masks else own.new_ones(list(own.shape))
    change = own - (earlier[0] if has_old else own.detach())
    ratio = (_by_sequence(change, mask) + 0 * own if s.is_set("^sequence") else change).exp()
    (terms, is_clipped), drifts = objective(s, _Sample(own, ratio, gain)), []
    terms = math.prod(weights, start=terms)
    if beta := s.number("beta"):
        drift = (earlier[-1] - own).expm1() - (earlier[-1] - own)
        drifts = [drift * ratio if s.is_set("bias_correction") else drift]
        terms = terms + beta * drifts[0]
    measure = reduce if math.prod(s.output) > 1 else _mean_of_tokens
    return reduce(terms, mask), *(measure(x, mask) for x in (*drifts, is_clipped))


def _importance(s: Signature, ratio: Tensor, gain: Tensor) -> Tensor:
    """1, unless a setting has a band. Then it is the ratio, and outside that its end, or 0."""
    band: Any = next((x for x in s.settings.values() if hasattr(x, "high")), None)
    if band is None:
        return ratio.new_ones(list(ratio.shape))
    bounded = ratio.clip(band.low, band.high)
    inside = ones_where(bounded == ratio, ratio)
    if "ppo" in band:
        is_good = ones_where(gain >= 0, ratio)
        unless_bad = ones_where(ratio.clip(band.low, _DUAL_CLIP) == ratio, ratio)
        inside = is_good * ones_where(ratio <= band.high, ratio) + (1 - is_good) * unless_bad
    return inside * ratio + (1 - inside) * bounded * ("clamp" in band)


def _centred(s: Signature, *tensors: Tensor) -> Any:
    """REINFORCE after a linear layer, less the score that the sampler expects.

    The sampler gives its likeliest tokens. Its tail is taken as the policy's, scaled to fit.
    """
    x, head, gain, drawn, likeliest, *bias = tensors[: len(s.floats)]
    tokens, mask, listed = tensors[len(s.floats) :]
    scores = log_softmax(as_rows(linear(x, head, *bias)) / s.number("temperature", 1))
    gain = gain.reshape([len(tokens), -1]).expand(list(tokens.shape)).reshape([-1, 1])
    own, log_p, log_q = picked(scores, tokens), picked(scores, listed), as_rows(likeliest)
    p, q, kept = log_p.detach().exp(), log_q.exp(), ones_where(mask.reshape([-1, 1]) != 0, own)
    entropy, tail = -total(scores.exp() * scores).detach(), 1 - total(q)
    factor = tail.clip(1e-300, None) / (1 - total(p)).clip(s.number("^eps"), None)
    weight = _importance(s, (own.detach() - drawn.reshape([-1, 1])).exp(), gain)
    score = weight * own
    if s.is_set("cent"):
        of_tail = factor * _importance(s, 1 / factor, gain)
        residue = q * _importance(s, p / q, gain) - of_tail * p
        score = score - total(residue * log_p) + of_tail * entropy
    loss = -(gain * score * kept).sum() / (s.number("num_items") or kept.sum().clip(1, None))
    drift = total(q * (log_q - log_p)) + tail * factor.clip(1e-9, None).log()
    measures = entropy, drift, ones_where(weight == 0, own)
    return loss, *(_mean_of_tokens(y.detach(), kept) for y in measures)


def policies(s: Signature) -> Iterator[Formula]:
    x = s.floats[0]
    if len(x) == 3 and list(s.others[:1]) == [(x[0], x[1] - 1)] and x[:1] in s.floats:
        objectives = _clipped, _capped_weight, _gated, _unclipped
        for options in product(objectives, _reductions(s), (True, False)):
            yield Formula("a policy loss", partial(_policy, s, *options))
    if len(x) == 3 and len(s.floats) in (5, 6) and list(s.others[:2]) == [x[:2]] * 2:
        yield Formula("a centred policy loss", partial(_centred, s))
