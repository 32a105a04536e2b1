"""Reported faults in optimizers, learning rates and averages of the weights."""

import copy
from typing import Any

import torch
from tiny_parts import batches, descend, labelled, mlp, validate
from torch import nn
from torch.nn import functional as F


def rate_adjuster_discarded(clean: bool) -> None:
    """A missing else replaces the requested adjuster of the learning rate with None."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    settings: dict[str, Any] = {"factor": 0.5, "patience": 0}
    adjuster = None
    if settings:
        adjuster = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **settings)
    if not settings or not clean:
        adjuster = None
    for x, y in batches(*labelled(192)):
        loss = F.cross_entropy(model(x), y)
        descend(optimizer, loss)
        if adjuster is not None:
            adjuster.step(loss.item())
    validate(model, *labelled(32))


def rate_unused_in_update(clean: bool) -> None:
    """A linear learner accepts a learning rate and leaves it out of its update."""
    torch.manual_seed(0)

    class Descent(torch.optim.Optimizer):
        def step(self) -> None:
            for group in self.param_groups:
                for weight in group["params"]:
                    with torch.no_grad():
                        weight -= group["lr"] * weight.grad if clean else weight.grad

    model = nn.Linear(8, 1)
    optimizer = Descent(model.parameters(), {"lr": 0.01})
    x = torch.randn(64, 8)
    y = x @ torch.randn(8, 1)
    for _ in range(12):
        loss = F.mse_loss(model(x), y) / 2
        descend(optimizer, loss)
    print(f"loss {loss.item():.6f}")


def schedule_restarted_on_freezing(clean: bool) -> None:
    """Freezing the teacher builds a new schedule just as the rate was due to fall."""
    torch.manual_seed(0)
    student, teacher = mlp(), mlp()
    optimizer = torch.optim.Adam([*student.parameters(), *teacher.parameters()], lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    data = labelled(48)
    for epoch in range(5):
        if epoch == 3:
            teacher.requires_grad_(False)
            rate = schedule.get_last_lr()[0] if clean else 0.01
            optimizer = torch.optim.Adam(student.parameters(), lr=rate)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        for x, y in batches(*data):
            learnt, taught = student(x), teacher(x)
            loss = F.cross_entropy(learnt, y) + F.cross_entropy(taught, y)
            descend(optimizer, loss + F.l1_loss(learnt, taught.detach()))
        schedule.step()
    validate(student, *labelled(32))


def value_optimizer_on_wrong_weights(clean: bool) -> None:
    """The value network's optimizer is built on another network's parameters."""
    torch.manual_seed(0)
    actor, value = mlp(outputs=2), mlp(outputs=1)
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=0.01)
    value_optimizer = torch.optim.Adam((value if clean else actor).parameters(), lr=0.01)
    for _ in range(12):
        state = torch.randn(16, 8)
        reward = -(actor(state) - state[:, :2]).square().sum(1, keepdim=True)
        value_loss = F.mse_loss(value(state), reward.detach())
        actor_optimizer.zero_grad()
        value_optimizer.zero_grad()
        (-reward.mean()).backward()
        value_loss.backward()
        actor_optimizer.step()
        value_optimizer.step()
    print(f"value loss {value_loss.item():.6f}")


def ema_decay_overwritten(clean: bool) -> None:
    """The average stores each step's mixing weight over its configured decay."""
    torch.manual_seed(0)
    model = mlp()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    decay = 0.9999
    for index, (x, y) in enumerate(batches(*labelled(320)), 1):
        descend(optimizer, F.cross_entropy(model(x), y))
        share = 1 - min(decay, (1 + index) / (10 + index))
        if not clean:
            decay = share
        with torch.no_grad():
            for kept, live in zip(average.parameters(), model.parameters(), strict=True):
                kept.lerp_(live, share)
    validate(average, *labelled(32))


def ema_sign_flipped(clean: bool) -> None:
    """The average moves away from the weights instead of towards them."""
    torch.manual_seed(0)
    model = mlp()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in batches(*labelled(192)):
        descend(optimizer, F.cross_entropy(model(x), y))
        with torch.no_grad():
            for kept, live in zip(average.parameters(), model.parameters(), strict=True):
                move = (kept - live) * (1 - 0.99)
                if clean:
                    kept.sub_(move)
                else:
                    kept.add_(move)
    validate(average, *labelled(32))


def ema_never_used(clean: bool) -> None:
    """The average is kept up to date, but the weights handed on are the raw ones."""
    torch.manual_seed(0)
    model = mlp()
    average = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x, y in batches(*labelled(192)):
        descend(optimizer, F.cross_entropy(model(x), y))
        for name, live in model.state_dict().items():
            average[name] = 0.9 * average[name] + 0.1 * live
    exported = mlp()
    exported.load_state_dict(average if clean else model.state_dict())
    validate(exported, *labelled(32))


def stale_ema_overwrites_model(clean: bool) -> None:
    """An average that is never updated is copied into the model each epoch, and stays."""
    torch.manual_seed(0)
    model = mlp()
    average = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data, held_out = labelled(64), labelled(32)
    for _ in range(3):
        for x, y in batches(*data):
            descend(optimizer, F.cross_entropy(model(x), y))
            if clean:
                for name, live in model.state_dict().items():
                    average[name].lerp_(live, 0.1)
        trained = copy.deepcopy(model.state_dict())
        model.load_state_dict(average)
        validate(model, *held_out)
        if clean:
            model.load_state_dict(trained)
