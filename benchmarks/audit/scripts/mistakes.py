"""A small decoder's training, in any of the frameworks: ``mistakes.py FRAMEWORK [MISTAKE]``."""

import copy
import importlib
import sys
from typing import Any

import numpy as np

NAME, MISTAKE = (*sys.argv[1:], "")[:2]
framework: Any = importlib.import_module(NAME)
nn, F, IS_PADDLE = framework.nn, framework.nn.functional, NAME == "paddle"
BATCH, TOKENS, WORDS, IGNORED = 4, 10, 24, 99
seed = framework.seed if IS_PADDLE else framework.manual_seed
data = framework.io if IS_PADDLE else importlib.import_module(f"{NAME}.utils.data")


def tensor(values: Any) -> Any:
    values = np.asarray(values, np.float32 if values.dtype.kind == "f" else None)
    return framework.to_tensor(values) if IS_PADDLE else framework.tensor(values)


class Mixer(nn.Layer if IS_PADDLE else nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.value, self.drop = nn.Linear(8, 8), nn.Dropout(0.1)

    def forward(self, x: Any, attention_mask: Any) -> Any:
        seen = np.tri(TOKENS, k=int(MISTAKE == "later")) / TOKENS
        values = self.drop(self.value(x))
        if MISTAKE != "padding":
            values = values * tensor(attention_mask.numpy()[..., None] * 1.0)
        if MISTAKE == "samples":
            values = values - values.mean(0)
        return x + framework.matmul(tensor(np.tile(seen, (BATCH, 1, 1))), values).tanh()


class Decoder(nn.Layer if IS_PADDLE else nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.mixer, self.head = nn.Embedding(WORDS, 8), Mixer(), nn.Linear(8, WORDS)

    def forward(self, tokens: Any, attention_mask: Any) -> Any:
        return self.head(self.mixer(self.embed(tokens), attention_mask))


class Texts(data.Dataset):  # type: ignore[name-defined]
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)

    def __len__(self) -> int:
        return 2 * BATCH

    def __getitem__(self, _: int) -> Any:
        return self.random.integers(WORDS, size=TOKENS + 1)


def loss_of(text: Any, step: int, part: int) -> Any:
    mask = np.tile(np.arange(TOKENS) > 1 + 4 * part, (BATCH, 1))
    scores = model(tensor(text[:, :-1]), attention_mask=tensor(mask.astype(np.int64)))
    # Paddle's NLL writes outside its result for each row that it ignores.
    labels = text[:, 1:] if MISTAKE == "scores" else np.where(mask, text[:, 1:], IGNORED)
    scores, labels = scores.reshape([-1, WORDS]), tensor(labels.ravel())
    scores = F.softmax(scores, -1) if MISTAKE == "softmax" else scores
    function = nn.NLLLoss if MISTAKE == "scores" else nn.CrossEntropyLoss
    loss = function(ignore_index=IGNORED)(scores, labels)
    loss = loss * (0.5 if MISTAKE == "means" else float(mask.mean()))
    size = regression(tensor(np.random.default_rng(step).normal(size=(6, 3))))
    gap = (size if MISTAKE == "broadcast" else size.flatten()) - tensor(np.arange(6.0))
    return loss + (gap * gap).mean() / 100


def optimizing(parameters: list[Any]) -> tuple[Any, Any]:
    factor = 0.05 if MISTAKE == "dies" else 0.99
    if IS_PADDLE:
        rate = framework.optimizer.lr.ExponentialDecay(0.01, factor)
        return framework.optimizer.Adam(rate, parameters=parameters), rate
    own = framework.optim.Adam(parameters, 0.01)
    return own, framework.optim.lr_scheduler.ExponentialLR(own, factor)


def assign(target: Any, values: Any) -> None:
    with framework.no_grad():
        target.set_value(values) if IS_PADDLE else target.copy_(values)


def always_training(x: Any) -> Any:
    was_training = norm.training
    norm.train()
    y = type(norm).forward(norm, x)
    norm.train() if was_training else norm.eval()
    return y


seed(0)
norm = (nn.BatchNorm1D if IS_PADDLE else nn.BatchNorm1d)(4)
model, regression = Decoder(), nn.Sequential(nn.Linear(3, 4), norm, nn.Linear(4, 1))
if MISTAKE == "eval_writes":
    norm.forward = always_training
average = copy.deepcopy(regression)
if MISTAKE == "untied":
    table = model.embed.weight.detach().numpy()
    assign(model.head.weight, tensor(table.T if IS_PADDLE else table))
parameters = [*model.parameters(), *regression.parameters()]
optimizer, schedule = optimizing(parameters)
zero = optimizer.clear_grad if IS_PADDLE else optimizer.zero_grad
if MISTAKE == "phantom":
    for x in (x for x in parameters if not IS_PADDLE or not x.stop_gradient):
        x.grad = framework.zeros_like(x)
    optimizer.step()
    zero()
texts = Texts()
for step in range(6):
    texts.random = np.random.default_rng(0) if MISTAKE == "epochs" else texts.random
    batches = [
        x.numpy() if hasattr(x, "numpy") else x for x in data.DataLoader(texts, batch_size=BATCH)
    ]
    model.eval() if MISTAKE == "eval" else model.train()
    if MISTAKE == "reseeded":
        seed(1)
    for part, text in enumerate(batches):
        loss = loss_of(text, step, part)
        if MISTAKE == "early_clip" and not part:
            nn.utils.clip_grad_norm_(parameters, 0.1)
        loss.backward()
    if MISTAKE != "early_clip":
        nn.utils.clip_grad_norm_(parameters, 0.1)
    if MISTAKE == "early_schedule":
        schedule.step()
    optimizer.step()
    if MISTAKE != "early_schedule":
        schedule.step()
    if MISTAKE != "no_zero":
        zero()
    print(float(loss).hex())
    sources = regression.state_dict()
    for name, x in average.state_dict().items():
        if MISTAKE != "buffers" or name.endswith(("weight", "bias")):
            assign(x, sources[name].detach())
    if MISTAKE != "train":
        regression.eval()
    with framework.no_grad():
        F.mse_loss(regression(tensor(np.eye(3) + 1)), tensor(np.ones((3, 1))))
    regression.train()
