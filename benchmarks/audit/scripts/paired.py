"""One training script that can be run in many ways, right and wrong: ``paired.py WORD KEY=VALUE``.

Every way reads the same batches. The weights are drawn from `seed`, and differ unless it is equal.
"""

import os
import sys
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

GIVEN = dict(word.partition("=")[::2] for word in sys.argv[1:])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, TOKENS, WORDS, WIDTH = 8, 8, 40, 16
IGNORED = -100


def number(key: str, default: float) -> float:
    return float(GIVEN.get(key, default))


def run(block: nn.Module, x: Any) -> Any:
    if "checkpoint" not in GIVEN:
        return block(x)
    return checkpoint(block, x, use_reentrant=GIVEN["checkpoint"] == "reentrant")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, eps=number("norm_eps", 1e-5))
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Any) -> Any:
        h = self.norm(x)
        q, k, v = self.query(h), self.key(h), self.value(h)
        if "sdpa" in GIVEN:
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal="acausal" not in GIVEN)
        else:
            mask = torch.full((TOKENS, TOKENS), -torch.inf, dtype=q.dtype).triu(1)
            x = x + (q @ k.mT / WIDTH**0.5 + mask).softmax(-1) @ v
        h = F.gelu(self.up(x.detach() if "detach" in GIVEN else x))
        return x + F.dropout(self.down(h), number("dropout", 0))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=0 if "padding" in GIVEN else None)
        self.register_buffer("position", torch.arange(TOKENS)[:, None] * number("stride", 0.1))
        self.blocks = nn.ModuleList(Block() for _ in range(int(number("blocks", 1))))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens: Any) -> Any:
        x = self.embed(tokens)
        x = x + (self.position * torch.arange(WIDTH)).sin().to(x.dtype)
        for block in self.blocks:
            x = run(block, x)
        return self.head(x)


class Convolutions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        norm = nn.BatchNorm2d(8) if "batch_norm" in GIVEN else nn.GroupNorm(2, 8)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.ReLU(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Linear(8, WORDS)

    def forward(self, images: Any) -> Any:
        if "channels_last" in GIVEN:
            images = images.contiguous(memory_format=torch.channels_last)
        return self.head(self.body(run(self.stem, images)).flatten(1))[:, None]


class Perceptron(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(12, WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, x: Any) -> Any:
        return self.head(self.hidden(x).relu())[:, None]


class Wrapper(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.backbone = model

    def forward(self, x: Any) -> Any:
        return self.backbone(x)


def batch(step: int) -> tuple[Any, Any]:
    seed = step + 100 * int(number("data", 0)) + 7 * ("other_batches" in GIVEN)
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(WORDS, (BATCH, TOKENS), generator=random)
    if "decoder" not in GIVEN:
        shape = (3, *[int(number("pixels", 12))] * 2) if "convolutions" in GIVEN else (12,)
        return torch.randn(BATCH, *shape, generator=random), labels[:, :1]
    if "ragged" in GIVEN:
        labels[torch.arange(TOKENS) > torch.arange(BATCH)[:, None]] = IGNORED
    return torch.randint(WORDS, (BATCH, TOKENS), generator=random), labels


def parallel(model: nn.Module) -> Any:
    if RANKS > 1 or "fsdp" in GIVEN:
        dist.init_process_group("gloo")
    if "fsdp" in GIVEN:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
        policy = MixedPrecisionPolicy(torch.bfloat16 if "short_shards" in GIVEN else None)
        for part in (*getattr(model, "blocks", ()), model):
            fully_shard(part, mesh=mesh, mp_policy=policy)
            if "undivided" in GIVEN:
                part.set_force_sum_reduction_for_comms(True)
                part.set_gradient_divide_factor(1)
        if "prefetch" in GIVEN:
            model.set_modules_to_forward_prefetch(list(model.blocks))
        return model
    if RANKS == 1 or "ddp" not in GIVEN:
        return model
    options = {"init_sync": "no_broadcast" not in GIVEN, "gradient_as_bucket_view": "view" in GIVEN}
    wrapped = nn.parallel.DistributedDataParallel(model, **options)
    if "hook" in GIVEN:
        wrapped.register_comm_hook(None, reduce_bucket)
    return wrapped


def reduce_bucket(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    values, how = bucket.buffer(), GIVEN["hook"]
    values = (values / RANKS).half() if how == "float16" else values
    work = dist.all_reduce(
        values, dist.ReduceOp.MAX if how == "max" else dist.ReduceOp.SUM, None, True
    )
    return work.get_future().then(lambda done: done.value()[0].float())


def optimizers(model: nn.Module) -> list[Any]:
    own = [x for k, x in model.named_parameters() if GIVEN.get("left_out") != k]
    rate = number("rate", 0.01) * (1 + RANK * ("rate_by_rank" in GIVEN))
    if "muon" in GIVEN:
        matrices, others = ([x for x in own if (x.ndim == 2) == flag] for flag in (True, False))
        return [torch.optim.Muon(matrices, rate), torch.optim.AdamW(others, rate)]
    if "rmsprop" in GIVEN:
        return [torch.optim.RMSprop(own, rate)]
    if "adamw" in GIVEN:
        settings = {"weight_decay": number("decay", 0.1), "fused": "fused" in GIVEN}
        return [torch.optim.AdamW(own, rate, (0.9, number("beta2", 0.999)), **settings)]
    if "by_hand" in GIVEN:
        return []
    return [torch.optim.SGD(own, rate, number("momentum", 0.9), weight_decay=number("decay", 0))]


def loss_of(output: Any, labels: Any, count: int, parts: int) -> Any:
    pair, how = (output.flatten(0, 1).float(), labels.flatten()), GIVEN.get("loss", "tokens")
    if how == "tokens":
        return F.cross_entropy(*pair, reduction="sum") / (count / RANKS) * number("times", 1)
    loss = F.cross_entropy(*pair, reduction="sum" if how == "sum" else "mean")
    return loss / parts if how == "means" else loss


def backward(model: Any, step: int, scaler: Any) -> None:
    (inputs, labels), parts = batch(step), int(number("accumulate", 1))
    count, rank = int((labels != IGNORED).sum()), RANK * ("unsharded_data" not in GIVEN)
    pieces = [x.chunk(RANKS)[rank].chunk(parts) for x in (inputs, labels)]
    for i, (x, y) in enumerate(zip(*pieces, strict=True)):
        quiet = ("no_sync" in GIVEN and i < parts - 1) or "never_sync" in GIVEN
        if "fsdp" in GIVEN:
            model.set_requires_gradient_sync(not quiet)
        if "zero_each" in GIVEN:
            model.zero_grad()
        with model.no_sync() if quiet and "ddp" in GIVEN else nullcontext():
            with torch.autocast("cpu", torch.bfloat16, "bfloat16" in GIVEN):
                output = (model.module if "bypass" in GIVEN else model)(x)
            scaler.scale(loss_of(output, y, count, parts)).backward()
    for x in model.parameters() if "all_reduce" in GIVEN else ():
        dist.all_reduce(x.grad)
        x.grad /= RANKS if GIVEN["all_reduce"] == "mean" else 1


def main() -> None:
    torch.manual_seed(int(number("seed", 0)) + RANK * ("seed_by_rank" in GIVEN))
    kind = (
        Decoder if "decoder" in GIVEN else Convolutions if "convolutions" in GIVEN else Perceptron
    )
    model: Any = kind()
    if "frozen" in GIVEN:
        model.get_parameter(GIVEN["frozen"]).requires_grad_(False)
    model = parallel(Wrapper(model) if "wrapped" in GIVEN else model)
    updaters = optimizers(model)
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in GIVEN)
    model = torch.compile(model, backend=GIVEN["compile"]) if "compile" in GIVEN else model
    for step in range(int(number("steps", 5))):
        if step == number("raise_at", -1) and RANK == RANKS - 1:
            raise ValueError("a planted error")
        if "no_zero" not in GIVEN:
            model.zero_grad()
        backward(model, step, scaler)
        if "clip" in GIVEN:
            scaler.unscale_(updaters[0])
            nn.utils.clip_grad_norm_(model.parameters(), number("clip", 1))
        for optimizer in updaters:
            scaler.step(optimizer)
            if "schedule" in GIVEN:
                optimizer.param_groups[0]["lr"] *= number("schedule", 1)
        scaler.update()
        with torch.no_grad():
            for x in model.parameters():
                if not updaters:
                    x -= number("rate", 0.01) * x.grad
                if "clamp" in GIVEN:
                    x.clamp_(-0.2, 0.2)


class Experiment:
    def __init__(self) -> None:
        main()


if __name__ == "__main__":
    Experiment() if "in_a_constructor" in GIVEN else main()
