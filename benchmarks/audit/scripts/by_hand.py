"""Tensor, sequence and expert parallelism in Megatron's manner, with the faults of `fault=NAME`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from small_llama import EXPERTS, GIVEN, WORDS
from torch import nn

FAULT = GIVEN.get("fault", "")
Move = Callable[[Any, Any], Any]


def same(x: Any, _: Any) -> Any:
    return x.clone()


def summed(x: Any, group: Any) -> Any:
    dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format), group=group)
    return x


def gathered(x: Any, group: Any, axis: int = 1) -> Any:
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group)
    return torch.cat(parts, axis)


def own_part(x: Any, group: Any, axis: int = 1) -> Any:
    return x.chunk(group.size(), axis)[group.rank()].clone()


def scattered(x: Any, group: Any, axis: int = 1) -> Any:
    parts = [part.contiguous() for part in x.chunk(group.size(), axis)]
    dist.reduce_scatter(result := torch.empty_like(parts[0]), parts, group=group)
    return result


class Moved(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, group: Any, there: Move, back: Move) -> Any:
        context.group, context.back = group, back
        return there(x, group)

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        return context.back(dy, context.group), None, None, None


def cut(tensor: Any, group: Any, axis: int, rank: int) -> Any:
    if tensor is None:
        return None
    part = nn.Parameter(tensor.detach().chunk(group.size(), axis)[rank].clone())
    part.is_shard = True
    return part


class Column(nn.Module):
    def __init__(self, whole: nn.Linear, group: Any, fault: str) -> None:
        super().__init__()
        rank = (group.rank() + (fault == "other_heads")) % group.size()
        self.weight, self.bias = (cut(x, group, 0, rank) for x in (whole.weight, whole.bias))
        self.group = group
        self.moves: Any = (same, same if fault == "input_gradient_unreduced" else summed)
        self.moves = (gathered, scattered) if "sp" in GIVEN else self.moves

    def forward(self, x: Any) -> Any:
        return F.linear(Moved.apply(x, self.group, *self.moves), self.weight, self.bias)


class Row(nn.Module):
    def __init__(self, whole: nn.Linear, group: Any, fault: str) -> None:
        super().__init__()
        self.weight, self.bias = cut(whole.weight, group, 1, group.rank()), whole.bias
        self.group, self.fault = group, fault
        self.moves: Any = {
            "output_unreduced": (same, same),
            "output_gradient_reduced": (summed, summed),
        }.get(fault, (scattered, gathered) if "sp" in GIVEN else (summed, same))

    def forward(self, x: Any) -> Any:
        if self.fault == "bias_on_each_rank":
            return Moved.apply(F.linear(x, self.weight, self.bias), self.group, *self.moves)
        y = Moved.apply(F.linear(x, self.weight), self.group, *self.moves)
        y = y / self.group.size() if self.fault == "output_averaged" else y
        return y if self.bias is None else y + self.bias


class Words(nn.Module):
    def __init__(self, whole: nn.Embedding, group: Any) -> None:
        super().__init__()
        self.weight, self.group = cut(whole.weight, group, 0, group.rank()), group

    def forward(self, tokens: Any) -> Any:
        own = tokens - (start := self.group.rank() * len(self.weight))
        is_here = (own >= 0) & (own < len(self.weight))
        padding = 0 if start == 0 or FAULT == "padding_on_each_rank" else None
        y = F.embedding(own * is_here, self.weight, padding)
        y = y if FAULT == "words_unmasked" else y * is_here[..., None]
        return Moved.apply(
            y, self.group, *(scattered, gathered) if "sp" in GIVEN else (summed, same)
        )


class SplitCrossEntropy(torch.autograd.Function):
    """Of each token, from this rank's share of the logits."""

    @staticmethod
    def forward(context: Any, logits: Any, labels: Any, group: Any, smoothing: float) -> Any:
        top, size = logits.amax(-1, keepdim=True), logits.shape[-1]
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
        scores = logits - top
        total = summed(scores.exp().sum(-1, keepdim=True), group)
        is_label = (torch.arange(size) + group.rank() * size == labels[..., None]).to(scores.dtype)
        words = size if FAULT == "smoothed_over_own_words" else WORDS
        wanted = (1 - smoothing) * is_label + smoothing / words
        weight = 1 - smoothing + smoothing * WORDS / words
        context.save_for_backward(weight * scores.exp() / total - wanted)
        return weight * total[..., 0].log() - summed((wanted * scores).sum(-1), group)

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        return context.saved_tensors[0] * dy[..., None], None, None, None


def split_loss(logits: Any, labels: Any, group: Any, smoothing: float) -> Any:
    logits = logits.float()
    if "gathers" not in GIVEN:
        return SplitCrossEntropy.apply(logits, labels, group, smoothing).mean()
    back = scattered if FAULT == "gathered_gradient_summed" else own_part
    logits = Moved.apply(logits, group, lambda x, g: gathered(x, g, 2), lambda x, g: back(x, g, 2))
    if FAULT == "gathered_into_split_loss":
        return SplitCrossEntropy.apply(logits, labels, group, smoothing).mean()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=smoothing)


def split_tensors(model: Any, group: Any) -> None:
    """A fault is planted in the last block."""
    for block in model.blocks:
        attention, mlp, fault = block.attention, block.mlp, FAULT * (block is model.blocks[-1])
        attention.query, attention.value = (
            Column(x, group, "") for x in (attention.query, attention.value)
        )
        attention.key = Column(attention.key, group, fault if fault == "other_heads" else "")
        attention.out, fault = (
            Row(attention.out, group, ""),
            "" if fault == "other_heads" else fault,
        )
        mlp.gate, mlp.up = Column(mlp.gate, group, fault), Column(mlp.up, group, fault)
        mlp.down = Row(mlp.down, group, fault)
    model.embed = model.embed and Words(model.embed, group)
    model.head = model.head and Column(model.head, group, "")


def sum_copies(model: Any, group: Any) -> None:
    """The gradients of the whole tensors that see only a part of the tokens or heads."""
    for name, x in model.named_parameters():
        is_partial = "query_norm" in name or ("sp" in GIVEN and not hasattr(x, "is_shard"))
        if is_partial and not (FAULT.endswith("_norm_unreduced") and FAULT[:-10] in name):
            dist.all_reduce(x.grad, group=group)


class Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, coming: list[int], going: list[int]) -> Any:
        context.counts = going, coming
        dist.all_to_all_single(
            y := x.new_empty(sum(coming), x.shape[1]), x.contiguous(), coming, going
        )
        return y

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        return Exchanged.apply(dy, *context.counts), None, None


def split_experts(mixture: Any) -> None:
    ranks, rank = dist.get_world_size(), dist.get_rank()
    count = EXPERTS // ranks
    mixture.experts = nn.ModuleList(mixture.experts[rank * count : (rank + 1) * count])
    alone = mixture.by_expert

    def by_expert(rows: Any, counts: Any) -> Any:
        dist.all_to_all_single(theirs := torch.empty_like(counts), counts)
        coming, going = (x.view(ranks, count).sum(1).tolist() for x in (theirs, counts))
        order = torch.arange(count).repeat(ranks).repeat_interleave(theirs).argsort(stable=True)
        y = alone(Exchanged.apply(rows, coming, going)[order], theirs.view(ranks, count).sum(0))
        return Exchanged.apply(y[order.argsort()], going, coming)

    mixture.by_expert = by_expert


def average_with_experts(model: Any) -> None:
    """An expert has had every rank's tokens, so its gradient is a sum over the ranks already."""
    for name, x in model.named_parameters():
        is_expert, is_forgotten = (
            "experts" in name,
            FAULT == "router_unreduced" and "router" in name,
        )
        if not is_expert and not is_forgotten:
            dist.all_reduce(x.grad)
        if not (is_expert and FAULT == "experts_undivided"):
            x.grad /= dist.get_world_size()
