"""Fused attention in plain operators, in memory that grows linearly with the length."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import Table, array
from conformance_torch._audit.resident import piece_on
from conformance_torch._audit.tensors import same_draws, set_random_state, unseen

_FLASH = "_scaled_dot_product_flash_attention"
ATTENTIONS = (
    *(f"_scaled_dot_product_{x}_attention" for x in ("efficient", "cudnn")),
    *(_FLASH, f"{_FLASH}_for_cpu"),
)
"""Those with a batch of [heads, length, size]."""
_WITH_PACKING = tuple(f"_{x}_attention_forward" for x in ("flash", "efficient", "cudnn"))
FUSED = (*ATTENTIONS, *_WITH_PACKING)
_NOT_KNOWN = ("seqused_k", "seqlen_k", "alibi_slopes", "block_table", "q_descale")
_FEWEST_ROWS = 16
_Fold = Callable[[Any], Any]


@dataclass(frozen=True)
class Pattern:
    scale: float
    before: int | None = None
    after: int | None = None
    """A query sees so many keys before and after its own, or all."""
    from_the_end: bool = False
    """Its own key is counted from the last one, where the lengths differ."""
    dropout: float = 0.0


def attend(
    pattern: Pattern, *tensors: Any, mask: Any = None, kept: Any = None, lazy: bool = False
) -> Any:
    """Of queries, keys and values as [batch, heads, length, size]. If it is `lazy`, only its
    gradient is computed."""
    mask = _added(mask, tensors[0])
    return internals.apply_unwatched(_ByBlocks, pattern, lazy, *tensors, mask, kept)


def _added(mask: Any, like: Any) -> Any:
    """As it is added to the scores."""
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.to(like.dtype).log()
    return None if mask is None else mask[(None,) * (4 - mask.ndim)]


class _ByBlocks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pattern: Pattern, lazy: bool, *tensors: Any) -> Any:
        context.pattern = pattern
        context.save_for_backward(*tensors)
        if lazy:
            return tensors[0].new_zeros(*tensors[0].shape[:3], tensors[2].shape[3])
        return _output(pattern, tensors)

    @staticmethod
    def backward(context: Any, dy: Any) -> tuple[Any, ...]:
        tensors = [None if x is None else x.detach() for x in context.saved_tensors]
        wanted = [i for i, is_wanted in enumerate(context.needs_input_grad[2:]) if is_wanted]
        totals = _gradients(context.pattern, tensors, dy, wanted, lambda x: x)
        return None, None, *map(totals.get, range(len(tensors)))


def _output(pattern: Pattern, tensors: Any) -> Any:
    output = tensors[0].new_zeros(*tensors[0].shape[:3], tensors[2].shape[3])
    for rows, block, parts in _blocks(pattern, tensors):
        output[:, :, rows] = block.output(*_parts(tensors, parts))
    return output


def _gradients(pattern: Pattern, tensors: Any, dy: Any, wanted: Any, fold: _Fold) -> dict[int, Any]:
    """By the tensor's number. Those of queries, keys and values are folded."""
    query, key, dy_folded = map(fold, (*tensors[:2], dy))
    like = query, key, fold(tensors[2]), tensors[3]
    totals = {i: torch.zeros_like(like[i]) for i in wanted}
    for rows, block, parts in _blocks(pattern, tensors):
        factors = query[parts[0]], key[parts[1]], dy_folded[:, :, rows]
        found = block.gradients(dy[:, :, rows], factors, *_parts(tensors, parts))
        for i, total in totals.items():
            total[parts[i]] += found[i].sum_to_size(total[parts[i]].shape)
    return totals


def _parts(tensors: Any, parts: list[Any]) -> list[Any]:
    return [None if x is None else x[part] for x, part in zip(tensors, parts, strict=True)]


def checksums_of(name: str, template: Table) -> Callable[..., dict[int, Any]] | None:
    """`Observed.checksums`. Each result is a product whose last factor can be folded first."""
    mask: Any = template.get("attn_mask", template.get("attn_bias"))
    numbers = [template[x].number for x in ("query", "key", "value") if name in ATTENTIONS]
    if len(set(numbers)) < 3 or template["dropout_p"]:
        return None

    @unseen()
    def checksums(inputs: Any, gradients: Any, fold: _Fold) -> dict[int, Any]:
        query, key, value = (inputs[i] for i in numbers)
        pattern = _pattern(name, template | {"query": query})
        rest = _added(None if mask is None else inputs[mask.number], query), None
        if not gradients:
            return {0: _output(pattern, (query, key, fold(value), *rest))}
        found = _gradients(pattern, (query, key, value, *rest), gradients[0], range(3), fold)
        return {numbers[i]: x for i, x in found.items()}

    return checksums


def _blocks(pattern: Pattern, tensors: Any) -> Iterator[tuple[slice, "_Block", list[Any]]]:
    """For each block of queries: its rows, its arithmetic, and the part that it reads of each
    tensor. Keys that none of them sees are left out."""
    query, key, *_ = tensors
    (batch, heads, queries), keys, every = query.shape[:3], key.shape[2], slice(None)
    count = max(2 * piece_on(query.device) // max(batch * heads * keys, 1), _FEWEST_ROWS)
    shift = keys - queries if pattern.from_the_end else 0
    for start in range(0, queries, count):
        rows = slice(start, min(start + count, queries))
        first = 0 if pattern.before is None else max(start + shift - pattern.before, 0)
        end = keys if pattern.after is None else min(rows.stop + shift + pattern.after, keys)
        if first >= end:
            continue
        seen, parts = slice(first, end), list[Any]()
        parts += [(every, every, rows), (every, every, seen), (every, every, seen)]
        for x in tensors[3:]:
            sizes = (1, 1) if x is None else x.shape[2:]
            own = (part if n > 1 else every for part, n in zip((rows, seen), sizes, strict=True))
            parts.append((every, every, *own))
        yield rows, _Block(pattern, start + shift - first), parts


@dataclass(frozen=True)
class _Block:
    """Consecutive heads share a head of keys, so their queries are rows of one matrix."""

    pattern: Pattern
    offset: int
    """The first query's own key."""

    def output(self, query: Any, key: Any, value: Any, mask: Any, kept: Any) -> Any:
        weights = self._dropped(self._weights(query, key, mask), kept)
        return (_grouped(weights, key) @ value).view(*query.shape[:3], -1)

    def gradients(self, dy: Any, factors: Any, *tensors: Any) -> Any:
        """Of the queries, keys, values and the mask. The `factors` are the queries, the keys and
        `dy` again, folded or not, for the last products."""
        query, key, value, mask, kept = tensors
        weights, scale = self._weights(query, key, mask), self.pattern.scale
        dvalue = _grouped(self._dropped(weights, kept), key).mT @ _grouped(factors[2], key)
        dscores = self._dropped((_grouped(dy, key) @ value.mT).view_as(weights), kept).mul_(weights)
        dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1)
        dquery = (_grouped(dscores, key) @ factors[1]).view(factors[0].shape) * scale
        dkey = _grouped(dscores, key).mT @ _grouped(factors[0] * scale, key)
        return dquery, dkey, dvalue, dscores

    def _weights(self, query: Any, key: Any, mask: Any) -> Any:
        before, after, offset = self.pattern.before, self.pattern.after, self.offset
        scores = (_grouped(query * self.pattern.scale, key) @ key.mT).view(*query.shape[:3], -1)
        if after is not None:
            first = max(offset + after + 1, 0)
            later = scores[..., first:]
            later += later.new_full(later.shape[2:], -torch.inf).triu(offset + after + 1 - first)
        if before is not None:
            scores += scores.new_full(scores.shape[2:], -torch.inf).tril(offset - before - 1)
        if mask is None and offset >= 0 and before is None:
            return scores.softmax(-1)
        # A query that sees no key gives zeros.
        return torch.ops.aten._safe_softmax(scores if mask is None else scores + mask, -1)

    def _dropped(self, weights: Any, kept: Any) -> Any:
        return weights if kept is None else weights * kept / (1 - self.pattern.dropout)


def _grouped(x: Any, key: Any) -> Any:
    return x.reshape(*key.shape[:2], -1, x.shape[3])


def of_kernels(
    query: Any, key: Any, value: Any, scale: float, before: Any, after: Any, mask: Any
) -> Any:
    """`Kernel.attention`."""
    return attend(Pattern(scale, before, after, True), query, key, value, mask=mask)


def _pattern(name: str, a: Table) -> Pattern:
    for option in (x for x in _NOT_KNOWN if a.get(x) is not None):
        raise NotImplementedError(f"its {option} is not known")
    before, after = (a.get(f"window_size_{x}") for x in ("left", "right"))
    before, after = (None if x is None or x < 0 else x for x in (before, after))
    before = a["window_size"] - 1 if a.get("window_size") else before
    after = 0 if a.get("is_causal") or a.get("custom_mask_type") else after
    from_the_end = name in (_FLASH, _WITH_PACKING[0]) or a.get("custom_mask_type") == 2
    scale = a["query"].shape[-1] ** -0.5 if a["scale"] is None else a["scale"]
    return Pattern(scale, before, after, from_the_end, a["dropout_p"])


def _starts(a: Table, side: str) -> list[int] | None:
    """Where each sequence begins, and the last one ends, if they are packed into one."""
    own = a.get(f"cum_seq_{side}", a.get(f"cu_seqlens_{side}"))
    return None if own is None else list(own.tolist())


def _by_heads(name: str, x: Any) -> Any:
    """A view as [batch, heads, length, size]."""
    if x.ndim == 3:
        return x[None].transpose(1, 2)
    return x.transpose(1, 2) if name in _WITH_PACKING[:2] else x


def _as_given(name: str, y: Any, like: Any) -> Any:
    return y[0].transpose(0, 1) if like.ndim == 3 else _by_heads(name, y)


def _fused(name: str, named: Any) -> Any:
    a, pattern = vars(named), _pattern(name, vars(named))
    query, key, value = (_by_heads(name, a[x]) for x in ("query", "key", "value"))
    mask = next((a[x] for x in ("attn_mask", "attn_bias", "bias") if x in a), None)
    function, kept = partial(attend, pattern, mask=mask, lazy=a["lazy"]), a.get("drawn")
    if not (starts := _starts(a, "q")):
        return _as_given(name, function(query, key, value, kept=kept), a["query"])
    parts = []
    for rows, keys in zip(_spans(starts), _spans(_starts(a, "k") or starts), strict=True):
        own = None if kept is None else kept[:, :, rows, : keys.stop - keys.start]
        parts.append(function(query[:, :, rows], key[:, :, keys], value[:, :, keys], kept=own))
    whole = torch.cat(parts, 2)
    # Rows after the last sequence may hold anything.
    whole = torch.nn.functional.pad(whole, (0, 0, 0, query.shape[2] - starts[-1]), value=torch.nan)
    return _as_given(name, whole, a["query"])


def bound_of(name: str, template: Table, dtype: str) -> Callable[..., Any]:
    """`Observed.bound`: a few roundings of a result's terms, which may be far larger than it is.

    The gradient of a score is a difference, and vanishes where one key takes all the weight.
    """
    numbers = [template[x].number for x in ("query", "key", "value")]

    @unseen()
    def bound(inputs: Any, gradients: Any, target: int) -> Any:
        given = [torch.as_tensor(inputs[i]) for i in numbers]
        query, key, value = (_by_heads(name, x) for x in given)
        scale = template["scale"] or query.shape[-1] ** -0.5
        heads = query.shape[1] // key.shape[1]
        # In 16 bits the largest features would allow for anything. But an early key's gradient is
        # a long sum, which a kernel may keep in 16 bits.
        size = _rms if dtype.endswith("16") else _largest
        q, (k, v) = size(query), (size(x).repeat_interleave(heads, 1) for x in (key, value))
        if not gradients:
            terms, like = v.expand(*query.shape[:3], -1), given[0]
        elif target in numbers:
            dy, like = _by_heads(name, torch.as_tensor(gradients[0])), given[numbers.index(target)]
            slopes = scale * (dy * v).norm(dim=3, keepdim=True)
            shared = (
                x.unflatten(1, (-1, heads)).sum(2) for x in (_largest(slopes) * q, _largest(dy))
            )
            each = [slopes * k, *(x.expand(-1, -1, key.shape[2], -1) for x in shared)]
            # One tensor may be several of the arguments.
            terms = sum(x for x, i in zip(each, numbers, strict=True) if i == target)
        else:
            return 0.0
        # A score's own rounding is a relative error of its weight. 16-bit kernels keep it wide.
        score = scale * float(query.norm(dim=3).max() * key.norm(dim=3).max())
        # What a query's gradient is the difference from is a sum over all keys.
        roundings = 16 + score + (2 * math.sqrt(key.shape[2]) if target == numbers[0] else 0)
        unit = torch.finfo(getattr(torch, dtype)).eps / 2
        share = 2 * unit if dtype.endswith("16") else roundings * unit
        allowed = _as_given(name, share * terms, like)
        return allowed if torch.is_tensor(inputs[0]) else array(allowed)

    return bound


def _rms(x: Any) -> Any:
    """Over the positions."""
    return x.square().mean(2, keepdim=True).sqrt()


def _largest(x: Any) -> Any:
    return x.abs().amax(2, keepdim=True)


def _spans(starts: list[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(starts)))


def kept_by_dropout(function: Any, named: Table, state: Any) -> Any:
    """The kernel keeps no mask. With equal scores and one-hot values, its output is the mask."""
    name = function.overloadpacket.__name__
    own = {k: _zeros_alike(x) if _is_real(x) else x for k, x in named.items()}
    values, parts = _by_heads(name, own["value"]), []
    starts = _starts(named, "k") or [0, values.shape[2]]
    longest, size = max(x.stop - x.start for x in _spans(starts)), values.shape[3]
    with same_draws(values.device):
        for first in range(0, longest, size):
            values.zero_()
            for span in _spans(starts):
                values[:, :, span][:, :, first : first + size].diagonal(0, -2, -1).fill_(1)
            set_random_state(values.device, state)
            parts.append(_by_heads(name, function(**own)[0]) > 0)
    return torch.cat(parts, -1)[..., :longest]


def _is_real(x: Any) -> bool:
    return bool(torch.is_tensor(x) and x.is_floating_point())


def _zeros_alike(x: Any) -> Any:
    """With its strides, since a kernel may need each row of a mask to be aligned."""
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return x.new_zeros(last + 1).as_strided(x.shape, x.stride())


EQUIVALENTS: dict[str, Callable[[Any], Any]] = {name: partial(_fused, name) for name in FUSED}
