"""Formulas of losses: cross entropy, and divergences between distributions."""

import math
from collections.abc import Callable, Iterator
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
    log_total,
    mean,
    ones_where,
    padding_of,
    picked,
    softmax,
    total,
)

_Reduction = Callable[[Tensor, Tensor], Tensor]
"""From the terms, and the weight of each row."""
_IGNORED = -100


def _reductions(s: Signature) -> Iterator[tuple[_Reduction, str, _Reduction | None]]:
    """Each with its slip, and with what is then meant."""
    if math.prod(s.output) > 1:
        yield (lambda x, _: x), "", None
        return
    yield _mean_of_rows, "", None
    yield (lambda x, _: x.sum()), "", None
    yield (lambda x, weights: _mean_of_rows(x, weights) / x.shape[-1]), "", None
    slip = "its mean counts the ignored rows" if "mean" in _texts(s) else ""
    yield (lambda x, _: x.sum() / x.shape[0]), slip, _mean_of_rows


def _texts(s: Signature) -> list[str]:
    return [x for x in s.settings.values() if isinstance(x, str)]


def _mean_of_rows(terms: Tensor, weights: Tensor) -> Tensor:
    return terms.sum() / weights.sum().clip(1e-300, None)


def _kept(s: Signature, rows: Tensor, labels: Tensor = None) -> Tensor:
    if labels is None:
        return rows.new_ones([rows.shape[0], 1])
    return ones_where(labels.reshape([-1, 1]) != s.number("ignore", _IGNORED), rows)


def _cross_entropy(
    s: Signature, reduce: _Reduction, padded: bool, logits: Tensor, *rest: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, its part that keeps the logits small, and the rows' log-sum-exp.

    `rest` are the labels, after the classes' weights if it has any.
    """
    *weights, labels = rest
    x, cap, smoothing = as_rows(logits), s.number("cap"), s.number("smooth")
    x = x * (s.number("logit_scal") or 1) / s.number("temperature", 1)
    x = cap * (x / cap).tanh() if cap else x
    kept, sizes = _kept(s, x, labels), log_total(x, padding_of(x.shape[1]) if padded else 0)
    classes = weights[0].reshape([1, -1]) if weights else x.new_ones([1, x.shape[1]])
    own = picked(classes.expand(list(x.shape)), labels) * kept
    terms = own * (sizes - picked(x, labels))
    if smoothing:
        terms = (1 - smoothing) * terms + smoothing * mean(classes * (sizes - x)) * kept
    small = reduce(s.number("lse_square|z_loss") * sizes * sizes * kept, kept)
    return reduce(terms, own) + small, small, sizes


def _after_linear(count: int, function: Callable[..., Any], *tensors: Tensor) -> Any:
    return function(linear(*tensors[:count]), *tensors[count:])


def _outputs(numbers: tuple[int, ...], function: Callable[..., Any], *tensors: Tensor) -> Any:
    results = function(*tensors)
    return tuple(results[i] for i in numbers)


def _heads(s: Signature) -> Iterator[Callable[[Callable[..., Any]], Callable[..., Any]]]:
    """The first operand has the logits, or is a linear layer's input."""
    x, *rest = s.floats
    if all(own in (x, x[-1:]) for own in rest):
        yield lambda function: function
    if rest and len(rest[0]) == 2 and rest[0][1:] == x[-1:]:
        yield lambda function: partial(_after_linear, 2, function)
        if rest[1:2] == [rest[0][:1]]:
            yield lambda function: partial(_after_linear, 3, function)


def cross_entropies(s: Signature) -> Iterator[Formula]:
    if len(s.others) != 1 or math.prod(s.others[0]) != math.prod(s.floats[0][:-1]):
        return
    for head, (reduce, slip, meant) in product(_heads(s), _reductions(s)):

        def variant(reduce: Any, padded: bool, numbers: Any = (0,), head: Any = head) -> Any:
            return head(partial(_outputs, numbers, partial(_cross_entropy, s, reduce, padded)))

        for numbers in ((0,), (0, 1), (0, 2)):
            right = variant(meant, False, numbers)
            yield Formula("cross entropy", variant(reduce, False, numbers), slip, right, True)
        if not slip:
            padding = "its block's padding counts as classes"
            yield Formula("cross entropy", variant(reduce, True), padding, variant(reduce, False))
    if s.floats[1:] == s.floats[:1]:
        yield Formula("cross entropy and total variation", partial(_with_variation, s))


def _with_variation(s: Signature, logits: Tensor, teacher: Tensor, labels: Tensor) -> Any:
    x, kept = as_rows(logits), _kept(s, as_rows(logits), labels)
    variation = total(_variation(softmax(x), softmax(as_rows(teacher))))
    return -picked(log_softmax(x), labels) * kept, variation * kept


def _variation(p: Tensor, q: Tensor) -> Tensor:
    return (p - q).abs() / 2


def _relative_entropy(log_q: Tensor, log_p: Tensor) -> Tensor:
    return log_p.exp() * (log_p - log_q)


def _of_probabilities(log_q: Tensor, p: Tensor) -> Tensor:
    return p * (p.clip(1e-300, None).log() - log_q)


def _jensen_shannon(share: float, log_q: Tensor, log_p: Tensor) -> Tensor:
    """At the ends, where it would vanish, it stands for the relative entropy."""
    if share in (0, 1):
        return _relative_entropy(log_p, log_q) if share else _relative_entropy(log_q, log_p)
    mix = (share * log_p.exp() + (1 - share) * log_q.exp()).log()
    return share * _relative_entropy(mix, log_p) + (1 - share) * _relative_entropy(mix, log_q)


def _divergence(s: Signature, terms: Any, reduce: _Reduction, *tensors: Tensor) -> Tensor:
    """Of two distributions, or of those that linear layers give from the first tensors."""
    floats, labels = tensors[: len(s.floats)], tensors[len(s.floats) :]
    temperature = s.number("temperature", 1)
    if len(floats) > 2:
        student = log_softmax(linear(*floats[:2]) / temperature)
        teacher = log_softmax(linear(*floats[2:]) / temperature) if floats[3:] else floats[2]
        floats = student, teacher
    kept = _kept(s, as_rows(floats[0]), *labels)
    return reduce(terms(*map(as_rows, floats)) * kept, kept)


def divergences(s: Signature) -> Iterator[Formula]:
    x, *rest = s.floats
    is_fused = len(rest) in (2, 3) and len(rest[0]) == 2 and rest[0][1:] == x[-1:]
    if not (rest == [x] or is_fused) or len(s.others) > 1:
        return
    kinds = [
        ("a relative entropy", _of_probabilities),
        ("a relative entropy", _relative_entropy),
        ("a Jensen-Shannon divergence", partial(_jensen_shannon, s.number("beta", 0.5))),
        ("a total variation", _variation),
        ("a squared error", lambda x, y: (x - y) * (x - y)),
    ]
    for (name, terms), (reduce, slip, _) in product(kinds, _reductions(s)):
        if not slip:
            yield Formula(name, partial(_divergence, s, terms, reduce))
