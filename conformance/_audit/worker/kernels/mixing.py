"""Formulas that mix features or positions: products, rotary embeddings and attention."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

from conformance._audit.worker.kernels.formula import (
    Formula,
    Signature,
    Tensor,
    linear,
    ones_where,
    places,
    softmax,
    total,
    transposed,
)
from conformance._audit.worker.kernels.norms import unit


def products(s: Signature) -> Iterator[Formula]:
    x, *rest = s.floats
    if s.others and not rest and len(x) == 2:
        yield Formula("embedding", lambda table, ids: table[ids.reshape([-1]).long()])
    if s.others or len(rest) not in (1, 2) or len(rest[0]) < 2 or x[:-1] != s.output[:-1]:
        return
    if rest[0][-2:] == (x[-1], s.output[-1]):
        yield Formula("a matrix product", lambda x, other, bias=0: x @ other + bias)
    if rest[0][-2:] == (s.output[-1], x[-1]):
        yield Formula("a linear layer", linear)


def _partners(x: Tensor, interleaved: bool) -> Tensor:
    """(a, b) becomes (-b, a), for neighbours, or for the two halves."""
    size = x.shape[-1]
    if interleaved:
        odd = places(x, size) % 2
        return odd * x.roll(1, -1) - (1 - odd) * x.roll(-1, -1)
    return x.roll(size // 2, -1) * (2 * ones_where(places(x, size) >= size // 2, x) - 1)


def _spread(table: Tensor, x: Tensor, axis: int, interleaved: bool) -> Tensor:
    """A table for each position, which is x's `axis`, with each angle at both of its features."""
    size, length = x.shape[-1], x.shape[axis]
    rows = table.reshape([-1, *table.shape[-2:]])[:, :length]
    if table.shape[-1] < size:
        features = places(x, size)
        pairs = (features / 2).floor() if interleaved else features % (size // 2)
        rows = rows @ ones_where(places(x, size // 2).reshape([-1, 1]) == pairs, x)
    return rows.unsqueeze(3 - axis)


def _rotary(axis: int, interleaved: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
    if "complex" in str(tensors[-1].dtype):
        tensors = (*tensors[:-1], tensors[-1].real, tensors[-1].imag)
    *turned, cos, sin = tensors
    cos, sin = (_spread(table, turned[0], axis, interleaved) for table in (cos, sin))
    return tuple(x * cos + _partners(x, interleaved) * sin for x in turned)


def _rotary_by_sections(sections: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Each run of pairs takes its angles from another table, as for time, height and width."""
    *turned, cos, sin = tensors
    pairs, ends = places(cos, cos.shape[-1]) % sum(sections), [0, *accumulate(sections)]
    masks = [ones_where(pairs >= a, cos) - ones_where(pairs >= b, cos) for a, b in pairwise(ends)]
    cos, sin = (sum(table[i] * mask for i, mask in enumerate(masks)) for table in (cos, sin))
    return _rotary(2, False, *turned, cos, sin)


def _rotary_in_part(count: int, axis: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """By halves of the first `count` features. The positions are on `axis`."""
    *turned, cos, sin = tensors
    tables, results = (cos[..., : count // 2], sin[..., : count // 2]), []
    for x in (x.transpose(axis, 1) for x in turned):
        at = places(x, x.shape[-1])
        [part], back = _rotary(1, False, x[..., :count], *tables), at[:count].reshape([-1, 1]) == at
        results.append(part @ ones_where(back, x) + x * ones_where(at >= count, x))
    return tuple(y.transpose(axis, 1) for y in results)


def rotations(s: Signature) -> Iterator[Formula]:
    if len(s.floats[0]) != 4 or len(s.floats) not in (2, 3, 4) or s.others or not s.keeps_size:
        return
    for axis, interleaved in product((2, 1), (False, True)):
        yield Formula("a rotary embedding", partial(_rotary, axis, interleaved))
    for axis in range(3):
        count = int(s.number("rot.*dim", s.floats[0][-1]))
        yield Formula("a rotary embedding", partial(_rotary_in_part, count, axis))
    for sections in (x for x in s.settings.values() if isinstance(x, list | tuple)):
        yield Formula("a rotary embedding", partial(_rotary_by_sections, sections))


def _attention(s: Signature, axis: int, scale: float, window: Any, *tensors: Tensor) -> Tensor:
    """The heads are on `axis`. A fourth tensor is a mask."""
    assert s.attention
    query, key, value = (x.transpose(1, axis) for x in tensors[:3])
    mask = tensors[3] if tensors[3:] else None
    scale = scale or query.shape[-1] ** -0.5
    return s.attention(query, key, value, scale, *window, mask).transpose(1, axis)


def attentions(s: Signature) -> Iterator[Formula]:
    if not s.attention or len(s.floats) < 3 or any(len(x) != 4 for x in s.floats[:3]):
        return
    windows: list[tuple[int | None, int | None]] = [(None, 0), (None, None)]
    if size := int(s.number("window|kernel_size")):
        windows += [(size // 2, size // 2), (size - 1, 0), (size, 0)]
    for axis, window in product((1, 2), windows):
        if s.floats[0][axis] % s.floats[1][axis] == 0:
            yield Formula("attention", partial(_attention, s, axis, s.number("scale"), window))


def _over_depth(eps: float, blocks: Tensor, query: Tensor, weight: Tensor) -> Tensor:
    """Each token attends to its own outputs of earlier blocks, which are on the first axis."""
    scores = total(unit(blocks, eps) * weight * query)
    return (softmax(scores.transpose(0, -1)).transpose(0, -1) * blocks).sum(0)


def _convolved(padding: int, scores: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    """Causal attention's weights, convolved over keys and over earlier queries."""
    at, (height, width) = places(scores, scores.shape[-1]), weight.shape[2:]
    distance = at.reshape([-1, 1]) - at
    is_past = ones_where(distance >= 0, scores)
    shares = softmax(scores + is_past.log())
    y = 0 if bias is None else bias.reshape([-1, 1])
    for i, j in product(range(height), range(width)):
        rows, columns = (ones_where(distance == n, scores) for n in (height - 1 - i, j - padding))
        y = y + weight[:, :, i, j] @ (rows @ shares @ columns).flatten(2)
    return y * is_past.reshape([-1])


def _stream_weights(s: Signature, x: Tensor, mixer: Tensor, bias: Tensor, *gains: Tensor) -> Any:
    """Of hyper-connections: into a layer, out of it, and a doubly stochastic mix of the streams."""
    count, eps = x.shape[-2], s.number("sinkhorn_eps")
    mixed = unit(x.flatten(-2), s.number("rms_eps")) @ mixer
    parts = slice(count), slice(count, 2 * count), slice(2 * count, None)
    into, out, among = (mixed[..., k] * a + bias[k] for k, a in zip(parts, gains, strict=True))
    among = softmax(among.reshape([-1, count, count])) + eps
    for step in range(2 * int(s.number("tmax|iter", 1)) - 1):
        among = among / (total(among, -1 if step % 2 else -2) + eps)
    return into.sigmoid() + s.number("pre_eps"), out.sigmoid() * s.number("mult", 2), among


def _into_streams(streams: Tensor, y: Tensor, gains: Tensor, mix: Tensor) -> Tensor:
    return mix @ streams + gains.unsqueeze(-1) * y.unsqueeze(-2)


def mixtures(s: Signature) -> Iterator[Formula]:
    x, *rest = s.floats
    if s.others:
        return
    if rest == [x[-1:]] * 2 and math.prod(x[1:]) == math.prod(s.output):
        yield Formula("attention over depth", partial(_over_depth, s.number("eps")))
    if len(x) == 4 and x[2] == x[3] and rest and len(rest[0]) == 4 and rest[0][1] == x[1]:
        yield Formula("multi-token attention", partial(_convolved, int(s.number("padding"))))
    if rest == [x[:-1]]:
        yield Formula("a weighted sum", lambda x, gains: transposed(x) @ gains.unsqueeze(-1))
    if len(rest) == 3 and rest[1] == x[:-1]:
        yield Formula("a mix of streams", _into_streams)
    if len(rest) == 5 and len(x) > 1 and rest[0][:1] == (x[-2] * x[-1],):
        yield Formula("the weights of hyper-connections", partial(_stream_weights, s))
