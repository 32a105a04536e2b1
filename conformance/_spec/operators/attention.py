"""y = softmax(scale x key^T + mask) value, for queries x [N, heads, T, D] and S keys.

Consecutive heads share one head of keys and values. A causal query at t sees the keys up to t.
A mask is added if it holds floats. Otherwise it is true for the keys that are seen; one of
integers is [N, S], as a tokenizer gives it. A query that sees no key gives zeros.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Fit, Guess, Hypothesis, number
from conformance._spec.conventions import FLOORED_LOGITS
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import BATCH, BOOLEAN, DTYPES, FINITE, Case, Draw, OperatorSpec
from conformance._spec.operators.softmax import Softmax
from conformance._spec.rounded import (
    Tensor,
    constant,
    matmul,
    moved,
    only,
    summed_to,
    transposed,
    value_of,
)


@dataclass(frozen=True)
class Attention(Operator):
    arguments = ("x", "key", "value", "mask")
    axis: ClassVar[int] = -1

    causal: bool = False
    scale: float = 0.0
    """Zero stands for 1 / sqrt(D)."""

    def forward(self, x: Tensor, key: Tensor, value: Tensor, mask: Tensor = None) -> Tensor:
        return matmul(self._weights(x, key, mask), self._for_each_head(value, x))

    def backward(
        self, dy: Tensor, x: Tensor, key: Tensor, value: Tensor, mask: Tensor = None
    ) -> tuple[Tensor, ...]:
        weights = self._weights(x, key, mask)
        dweights = matmul(dy, transposed(self._for_each_head(value, x)))
        dscores = weights * (dweights - (dweights * weights).sum(self.axis, keepdims=True))
        return (
            matmul(dscores, self._for_each_head(key, x)) * self._scale(x),
            self._by_group(matmul(transposed(dscores), x) * self._scale(x), key),
            self._by_group(matmul(transposed(weights), dy), value),
            summed_to(dscores, mask.shape) if _is_added(mask) else None,
        )

    def _weights(self, x: Tensor, key: Tensor, mask: Tensor) -> Tensor:
        scores = matmul(x, transposed(self._for_each_head(key, x))) * self._scale(x)
        seen = self.seen(scores.shape[2], scores.shape[3], mask)
        if _is_added(mask):
            scores = scores + only(mask, seen)
        hidden = np.where(seen | ~seen.any(self.axis, keepdims=True), 0, -np.inf)
        softmax = Softmax(self.axis, conventions=self.conventions)
        weights = softmax.forward(only(scores, seen) + constant(hidden, x))
        return weights if FLOORED_LOGITS in self.conventions else only(weights, seen)

    def seen(self, queries: int, keys: int, mask: Tensor) -> Any:
        seen = np.tri(queries, keys, 0 if self.causal else keys, dtype=bool)
        if mask is None:
            return seen
        if _is_added(mask):
            return seen & (value_of(mask) > -np.inf)
        return seen & (mask if mask.dtype == bool else mask[:, None, None] != 0)

    def _scale(self, x: Tensor) -> float:
        return float(self.scale or x.shape[-1] ** -0.5)

    def _for_each_head(self, shared: Tensor, x: Tensor) -> Tensor:
        return moved(shared, lambda own: own.repeat(x.shape[1] // own.shape[1], axis=1))

    def _by_group(self, each: Tensor, shared: Tensor) -> Tensor:
        return each.reshape(*shared.shape[:2], -1, *shared.shape[2:]).sum(2)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        names = [*list(call.arguments)[call.method == "backward" :], "mask"]
        x, key, mask = (
            call.arguments[names[0]],
            call.arguments[names[1]],
            call.arguments.get(names[3]),
        )
        lengths, size = (x.shape[2], key.shape[2]), x.shape[3]
        yield Guess("the scores are not scaled", call.changed(scale=1.0))
        yield Guess("the scale is 1 / head size, without the root", call.changed(scale=1 / size))
        text = "the scale is 1 / sqrt(width), not 1 / sqrt(head size)"
        yield Guess(text, call.changed(scale=(size * x.shape[1]) ** -0.5))
        yield from self._about_the_mask(call, names[3], mask, lengths)
        for text, wrong in (
            ("the softmax runs over the queries, not over the keys", _OverQueries),
            ("grouped heads take their keys in turn, not in consecutive runs", _InTurn),
        ):
            yield Guess(text, replace(call, operator=wrong(**vars(self))))
        text = f"the scale is {{}}; the model says {number(self._scale(x))}"
        yield Fit(text, lambda scale: call.changed(scale=scale)(), self._scale(x))

    def _about_the_mask(
        self, call: Call, name: str, mask: Array | None, lengths: tuple[int, int]
    ) -> Iterator[Hypothesis]:
        yield Guess(
            f"attention is {'not ' * self.causal}causal", call.changed(causal=not self.causal)
        )
        if mask is not None:
            yield Guess("the mask is ignored", call.given({name: None}))
        if _is_added(mask) or not (lengths[0] == lengths[1] or self.causal):
            return
        given = replace(self, causal=False).seen(*lengths, mask)
        past = self.seen(*lengths, None)

        def up_to(offset: int) -> Any:
            return np.tri(*lengths, offset, bool)

        surplus = lengths[1] - lengths[0]
        by_query = given if surplus else given.swapaxes(-1, -2)[..., :1]
        for text, seen in {
            "the mask is inverted": past & ~given,
            "the padding mask hides queries, not keys": past & by_query,
            "the padding mask is on the other side": past & given[..., ::-1],
            "the causal mask is on the wrong side: a token sees the later ones": given & ~up_to(-1),
            "the causal mask is shifted: a token sees the next one": given & up_to(1),
            "the causal mask is shifted: a token does not see itself": given & up_to(-1),
            "the causal mask is aligned to the last key, not the first": given & up_to(surplus),
        }.items():
            yield Guess(text, call.changed(causal=False).given({name: seen}))


class _OverQueries(Attention):
    axis = -2


class _InTurn(Attention):
    def _for_each_head(self, shared: Tensor, x: Tensor) -> Tensor:
        return np.tile(shared, (1, x.shape[1] // shared.shape[1], 1, 1))


def _is_added(mask: Tensor) -> bool:
    return mask is not None and value_of(mask).dtype.kind == "f"


def _lengths(case: Case) -> tuple[int, int]:
    more = {"equal": 0, "more_keys": 3, "fewer_keys": -2}[case.lengths]
    return case.length, case.length + more


def _inputs(case: Case, draw: Draw) -> Arrays:
    (queries, keys), heads = _lengths(case), case.heads * case.group
    inputs = {
        "x": draw.values(case.batch, heads, queries, case.size),
        "key": draw.plain(case.batch, case.heads, keys, case.size),
        "value": draw.plain(case.batch, case.heads, keys, case.size),
        "dy": draw.plain(case.batch, heads, queries, case.size),
    }
    if case.mask == "none":
        return inputs
    lead = {"padding": (case.batch,), "shared": (queries,), "boolean": (case.batch, 1, queries)}
    seen = draw.labels(3, *lead.get(case.mask, (case.batch, heads, queries)), keys) > 0
    seen[..., -1], seen[..., 0] = False, True
    seen.reshape(-1, keys)[-1] &= not case.masked_row
    if case.mask in ("additive", "shared"):
        return inputs | {"mask": np.where(seen, draw.plain(*seen.shape), -np.inf)}
    return inputs | {"mask": seen.astype(np.int64) if case.mask == "padding" else seen}


def _valid(case: Case) -> bool:
    return bool(
        _lengths(case)[1] > 0
        and (case.mask != "none" or not case.masked_row)
        and (case.mask in ("additive", "shared") or case.gradients != "mask")
    )


ATTENTION = OperatorSpec(
    name="attention",
    equations=Attention,
    options={
        "dtype": DTYPES,
        "mask": ("none", "padding", "boolean", "additive", "shared"),
        "masked_row": BOOLEAN,
        "causal": BOOLEAN,
        "scale": (0.0, 0.375),
        "group": (1, 2),
        "lengths": ("equal", "more_keys", "fewer_keys"),
        "gradients": ("all", "none", "x", "value", "mask"),
    },
    sizes={
        "batch": BATCH[:3],
        "heads": (1, 2, 3),
        "length": (1, 2, 3, 5, 17, 35),
        "size": (1, 2, 4, 8, 17, 64),
    },
    inputs=_inputs,
    differentiable=("x", "key", "value"),
    only_when_named=("mask",),
    valid=_valid,
    kinds=FINITE,
    conventions=(FLOORED_LOGITS,),
)
