"""A tiny attention model on tokens, for torch and OneFlow, and right and wrong variants of it."""

from dataclasses import dataclass

import numpy as np
from small_torch import F, nn, torch


def batches():
    """Only the second has padding."""
    ids = np.random.RandomState(0).randint(1, 20, (2, 6))
    short = ids[:, :4] * [[1, 1, 1, 1], [1, 1, 0, 0]]
    return [{"ids": x, "gain": 2.0, "labels": x[:, 0] % 3} for x in (ids, short)]


@dataclass
class Output:
    scores: object
    extras: dict


class Net(nn.Module):
    padding = True

    def __init__(self, fused=""):
        super().__init__()
        self.words, self.norm, self.fused = nn.Embedding(20, 8), nn.LayerNorm(8), fused
        if fused:
            self.packed = nn.Linear(8, 24)
        else:
            self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))
        self.out, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def attend(self, x, padded):
        x = self.norm(x)
        if self.fused == "by head":
            parts = self.packed(x).reshape(*x.shape[:2], 2, 3, 4).unbind(3)
        elif self.fused:
            parts = self.packed(x).chunk(3, -1)
        else:
            parts = self.query(x), self.key(x), self.value(x)
        q, k, v = (own.reshape(*x.shape[:2], 2, 4).transpose(1, 2) for own in parts)
        scores = q @ k.transpose(2, 3) / 2 - 1e9 * self.padding * padded[:, None, None]
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    def forward(self, ids, gain):
        x = self.words(ids)
        x = x + gain * self.attend(x, (ids == 0).to(x.dtype))
        return self.returned(self.head(x.mean(1)), x)

    def returned(self, scores, states):
        return Output(scores, {"states": states})


class Reordered(Net):
    def returned(self, scores, states):
        return {"extras": {"states": states}, "spare": states[0], "scores": scores}


class Scalar(Net):
    def forward(self, ids, gain, labels):
        return F.cross_entropy(super().forward(ids, gain).scores, labels)


class Unpadded(Net):
    padding = False


class Tied(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
        self.head.weight = self.words.weight if tied else self.head.weight

    def forward(self, ids):
        return self.head(self.words(ids).tanh())


def untied():
    return Tied(False)


def by_head():
    return Net("by head")


def checkpointed(reentrant=False, wrong=False):
    """A wrong one has switched a setting off by the time that its region is recomputed."""
    from torch.utils.checkpoint import checkpoint

    model = Net()
    attend = model.attend

    def recomputed(x, padded):
        factor = [1.0]
        y = checkpoint(lambda x: attend(x, padded) * factor[0], x, use_reentrant=reentrant)
        factor[0] = 1.01 if wrong else 1.0
        return y

    model.attend = recomputed
    return model


def reentrant():
    return checkpointed(True)


def recomputes_another():
    return checkpointed(True, wrong=True)


def compiled(backend="aot_eager"):
    return torch.compile(Net(), backend=backend)


def miscompiled():
    def backend(graph, _):
        return lambda *inputs: [x + 0.001 * (x - x.detach()) for x in graph(*inputs)]

    return compiled(backend)


def loss(output, batch):
    return F.cross_entropy(output.scores, batch["labels"])


def loss_of_each(output, batch):
    return F.cross_entropy(output.scores, batch["labels"], reduction="none")


def steeper_loss(output, batch):
    own = loss(output, batch)
    return own + 0.001 * (own - own.detach())


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.01)


def faster_adamw(model):
    return torch.optim.AdamW(model.parameters(), 1.001e-3, weight_decay=0.01)
