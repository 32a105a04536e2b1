"""Reported faults in the order and nesting of a training loop, and in its validation."""

import torch
from tiny_parts import batches, descend, labelled, mlp, validate
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


def tasks_inside_epochs(clean: bool) -> None:
    """Tasks meant to be learnt one after another are all revisited in every epoch."""
    torch.manual_seed(0)
    trunk = mlp(outputs=8)
    heads = nn.ModuleList(nn.Linear(8, 4) for _ in range(2))
    optimizer = torch.optim.SGD([*trunk.parameters(), *heads.parameters()], lr=0.1)
    tasks = [labelled(32) for _ in heads]
    if clean:
        order = [task for task in range(2) for _ in range(3)]
    else:
        order = [task for _ in range(3) for task in range(2)]
    for task in order:
        for x, y in batches(*tasks[task]):
            descend(optimizer, F.cross_entropy(heads[task](trunk(x)), y))
    for head in heads:
        validate(nn.Sequential(trunk, head), *labelled(32))


def train_mode_set_once(clean: bool) -> None:
    """The first validation turns dropout off, and later epochs never turn it on again."""
    torch.manual_seed(0)
    model = mlp(dropout=0.3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data, held_out = labelled(64), labelled(32)
    model.train()
    for _ in range(3):
        if clean:
            model.train()
        for x, y in batches(*data):
            descend(optimizer, F.cross_entropy(model(x), y))
        model.eval()
        validate(model, *held_out)


def step_outside_batch_loop(clean: bool) -> None:
    """The update is indented one level too little, so each epoch trains on its last batch."""
    torch.manual_seed(0)
    model = mlp(outputs=8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    fields = torch.randn(64, 8)
    later = (fields + fields.roll(1, 1)) / 2
    for _ in range(10):
        for x, y in batches(fields, later):
            if clean:
                loss = F.mse_loss(model(x), y)
                descend(optimizer, loss)
        if not clean:
            loss = F.mse_loss(model(x), y)
            descend(optimizer, loss)
        print(f"loss {loss.item():.6f}")


def leftover_break(clean: bool) -> None:
    """A stray early exit cuts each epoch short after a fixed number of batches."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data, held_out = labelled(160), labelled(32)
    loader = DataLoader(list(zip(*data, strict=True)), batch_size=16, shuffle=True)
    for _ in range(3):
        for index, (x, y) in enumerate(loader):
            if not clean and index >= 4:
                break
            descend(optimizer, F.cross_entropy(model(x), y))
        validate(model, *held_out)


def accumulation_without_backward(clean: bool) -> None:
    """The branch that scales the loss for accumulation never calls backward."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    accumulate = 2
    for index, (x, y) in enumerate(batches(*labelled(320)), 1):
        loss = F.cross_entropy(model(x), y)
        if accumulate > 1:
            loss = loss / accumulate
        if clean or accumulate == 1:
            loss.backward()
        if index % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    validate(model, *labelled(32))


def metric_of_last_batch(clean: bool) -> None:
    """The evaluation gathers a score for each batch but reports only the last."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data, held_out = labelled(64), labelled(48)
    for _ in range(3):
        model.train()
        for x, y in batches(*data):
            descend(optimizer, F.cross_entropy(model(x), y))
        model.eval()
        gathered = []
        with torch.no_grad():
            for x, y in batches(*held_out):
                hits = (model(x).argmax(1) == y).float()
                gathered.append(hits)
        print(f"accuracy {(torch.cat(gathered) if clean else hits).mean().item():.6f}")


def validation_in_train_mode(clean: bool) -> None:
    """The validation sets evaluation mode, then training mode again before each forward."""
    torch.manual_seed(0)
    model = mlp(dropout=0.3)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
    data, held_out = labelled(64), labelled(32)
    for _ in range(3):
        model.train()
        for x, y in batches(*data):
            descend(optimizer, F.cross_entropy(model(x), y))
        model.eval()
        losses = []
        with torch.no_grad():
            for x, y in batches(*held_out):
                if not clean:
                    model.train()
                losses.append(F.cross_entropy(model(x), y))
        print(f"validation loss {torch.stack(losses).mean().item():.6f}")


def validation_updates_weights(clean: bool) -> None:
    """The periodic validation step also applies the gradients of its batch."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    held_x, held_y = labelled(16)
    for index, (x, y) in enumerate(batches(*labelled(192)), 1):
        model.train()
        descend(optimizer, F.cross_entropy(model(x), y))
        if index % 3 == 0:
            model.eval()
            loss = F.cross_entropy(model(held_x), held_y)
            if not clean:
                descend(optimizer, loss)
            print(f"validation loss {loss.item():.6f}")


def validation_skips_model(clean: bool) -> None:
    """The validation loss compares the targets with the inputs, not with the predictions."""
    torch.manual_seed(0)
    model = mlp(outputs=8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    seen, unseen = torch.randn(64, 8), torch.randn(32, 8)
    for _ in range(3):
        model.train()
        for x, y in batches(seen, seen.flip(1) / 2):
            descend(optimizer, F.mse_loss(model(x), y))
        model.eval()
        with torch.no_grad():
            losses = [
                F.mse_loss(model(x) if clean else x, y)
                for x, y in batches(unseen, unseen.flip(1) / 2)
            ]
        print(f"validation loss {torch.stack(losses).mean().item():.6f}")
