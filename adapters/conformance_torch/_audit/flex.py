"""`flex_attention` in plain operators, by blocks of queries."""

import math
from typing import Any

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.resident import piece_on

_FEWEST_ROWS = 16


def flexible(query: Any, key: Any, value: Any, score: Any, blocks: Any, *rest: Any) -> Any:
    """`flex_attention`'s operator, for a compiled graph's eager twin."""
    scale, _, score_buffers, mask_buffers = [*rest, (), ()][:4]
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    sizes, parts = (*query.shape[:3], key.shape[2]), []
    batch, heads, rows, keys = (torch.arange(n, device=query.device) for n in sizes)

    def changed(one: Any, *place: Any) -> Any:
        is_seen = blocks[-1](*place, *mask_buffers)
        return torch.where(is_seen, score(one, *place, *score_buffers), -torch.inf)

    for axis in reversed(range(4)):
        changed = torch.vmap(changed, (0, *(0 if i == axis else None for i in range(4))))
    count = max(4 * piece_on(query.device) // (len(batch) * len(heads) * len(keys)), _FEWEST_ROWS)
    for own, places in zip(query.split(count, 2), rows.split(count), strict=True):
        with internals.indexing_under_vmap():
            scores = changed(own.to(wide) @ key.to(wide).mT * scale, batch, heads, places, keys)
        weights = torch.ops.aten._safe_softmax(scores, -1).to(value.dtype)
        in_bits = (x / math.log(2) for x in (scores.logsumexp(-1), scores.amax(-1).detach()))
        parts.append((weights @ value, *in_bits))
    return tuple(torch.cat(x, 2) for x in zip(*parts, strict=True))
