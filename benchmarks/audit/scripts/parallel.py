"""A small Llama, split among ranks: ``parallel.py WORD KEY=VALUE``. Alone, it is not split.

`tp`, `pp` and `dp` give the ranks along each axis, and `ep` puts the experts on all of them.
`sp` also splits the sequence, `fsdp` shards over `dp`, and `by_hand` uses no DTensor.
"""

import time
from typing import Any

import by_hand
import torch
import torch.distributed as dist
import torch.nn.functional as F
from small_llama import BATCH, GIVEN, TOKENS, WORDS, Llama, number
from torch import nn

FAULT, SMOOTHING = GIVEN.get("fault", ""), 0.1 if "smoothing" in GIVEN else 0.0
SIZES = {axis: number(axis) for axis in ("pp", "dp", "tp")}
MICRO_BATCHES = 2


def with_dtensors(model: Any, mesh: Any) -> None:
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    between = Shard(1) if "sp" in GIVEN else Replicate()
    gathering = {"input_layouts": between, "desired_input_layouts": Replicate()}
    plan = {x: tp.PrepareModuleInput(**gathering) for x in ("attention", "mlp")}
    plan |= {f"attention.{x}": tp.ColwiseParallel() for x in ("query", "key", "value")}
    plan |= {f"mlp.{x}": tp.ColwiseParallel() for x in ("gate", "up")}
    plan |= {x: tp.RowwiseParallel(output_layouts=between) for x in ("attention.out", "mlp.down")}
    ends: dict[str, Any] = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": tp.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    if "sp" in GIVEN:
        plan |= {x: tp.SequenceParallel() for x in ("first_norm", "second_norm")}
        ends["norm"] = tp.SequenceParallel()
    for block in model.blocks:
        tp.parallelize_module(block, mesh, plan)
    tp.parallelize_module(model, mesh, {k: x for k, x in ends.items() if getattr(model, k)})


def split(model: Any, mesh: Any) -> Any:
    if SIZES["pp"] > 1:
        stage = mesh["pp"].get_local_rank()
        model.blocks = nn.ModuleList([model.blocks[stage]])
        for name in ("embed",) if stage else ("norm", "head"):
            setattr(model, name, None)
    if SIZES["tp"] > 1 and "by_hand" in GIVEN:
        by_hand.split_tensors(model, mesh["tp"].get_group())
    elif SIZES["tp"] > 1:
        with_dtensors(model, mesh["tp"])
    for block in model.blocks if "ep" in GIVEN else ():
        by_hand.split_experts(block.mlp)
    if "fsdp" in GIVEN:
        from torch.distributed.fsdp import fully_shard

        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh["dp"])
    elif SIZES["dp"] > 1 and "ep" not in GIVEN:
        return nn.parallel.DistributedDataParallel(model, process_group=mesh["dp"].get_group())
    return model


def loss_of(logits: Any, labels: Any, mesh: Any) -> Any:
    if "by_hand" in GIVEN and SIZES["tp"] > 1:
        return by_hand.split_loss(logits, labels, mesh["tp"].get_group(), SMOOTHING)
    how = "sum" if FAULT == "loss_undivided" else "mean"
    pair = logits.flatten(0, 1).float(), labels.flatten()
    return F.cross_entropy(*pair, label_smoothing=SMOOTHING, reduction=how)


def pipeline(model: Any, mesh: Any) -> Any:
    from torch.distributed import pipelining

    place, group = mesh["pp"].get_local_rank(), mesh["pp"].get_group()
    stage = pipelining.PipelineStage(model, place, 2, torch.device("cpu"), group=group)
    kind = pipelining.Schedule1F1B if "1f1b" in GIVEN else pipelining.ScheduleGPipe
    schedule = kind(
        stage, MICRO_BATCHES, lambda y, labels: loss_of(y, labels, mesh) / number("accumulate")
    )
    return lambda x, labels: schedule.step(target=labels) if place else schedule.step(x)


def finish_gradients(model: Any, mesh: Any) -> None:
    if "by_hand" in GIVEN and SIZES["tp"] > 1:
        by_hand.sum_copies(model, mesh["tp"].get_group())
    if "ep" in GIVEN:
        by_hand.average_with_experts(model)
    if "tied" in GIVEN and SIZES["pp"] > 1 and FAULT != "tied_unreduced":
        gradient = (model.embed or model.head).weight.grad
        time.sleep(0.5 if FAULT == "not_awaited" and model.head else 0)
        work = dist.all_reduce(gradient, group=mesh["pp"].get_group(), async_op=True)
        if FAULT == "not_awaited":
            gradient.mul_(1)
        work.wait()
    if FAULT == "copy_reduced":
        dist.all_reduce(model.norm.weight.grad)


def clip(model: Any, mesh: Any) -> None:
    is_by_hand = "by_hand" in GIVEN and SIZES["tp"] > 1
    if not (is_by_hand or SIZES["pp"] > 1) or FAULT == "clipped_by_own_norm":
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        return
    squares = torch.zeros(())
    for x in model.parameters():
        copies = 1 if hasattr(x, "is_shard") or FAULT == "copies_in_the_norm" else SIZES["tp"]
        squares += x.grad.square().sum() / copies
    for axis in ("tp", "pp"):
        dist.all_reduce(squares, group=mesh[axis].get_group())
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.05, squares.sqrt())


def main() -> None:
    torch.manual_seed(number("seed", 0))
    model, mesh = Llama(), None
    if max(SIZES.values()) > 1:
        dist.init_process_group("gloo")
        mesh = dist.init_device_mesh("cpu", tuple(SIZES.values()), mesh_dim_names=tuple(SIZES))
        model = split(model, mesh)
    if "sgd" in GIVEN:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)

    def passes(x: Any, labels: Any) -> None:
        with torch.autocast("cpu", torch.bfloat16, "bfloat16" in GIVEN):
            logits = model(x)
        (loss_of(logits, labels, mesh) / number("accumulate")).backward()

    run = pipeline(model, mesh) if SIZES["pp"] > 1 else passes
    data = torch.Generator().manual_seed(number("data", 0))
    for _ in range(4):
        text = torch.randint(WORDS, (BATCH, TOKENS + 1), generator=data)
        text = text.chunk(SIZES["dp"])[mesh["dp"].get_local_rank()] if mesh else text
        optimizer.zero_grad()
        for part in text.chunk(number("accumulate")):
            run(part[:, :-1].contiguous(), part[:, 1:].contiguous())
        finish_gradients(getattr(model, "module", model), mesh)
        if "clip" in GIVEN:
            clip(model, mesh)
        optimizer.step()


main()
