"""Reported faults in a loss, its gradient, or the forward pass that leads to it."""

import torch
from tiny_parts import batches, descend, labelled, mlp, validate
from torch import nn
from torch.nn import functional as F


def penalty_scaled_by_error(clean: bool) -> None:
    """A misplaced bracket in a written-out gradient multiplies the penalty by the error."""
    torch.manual_seed(0)
    users, items = nn.Embedding(12, 3), nn.Embedding(10, 3)
    optimizer = torch.optim.SGD([users.weight, items.weight], lr=0.02)
    ratings, penalty = torch.randn(12, 3) @ torch.randn(3, 10), 0.1
    for _ in range(12):
        user, item = torch.randint(12, (16,)), torch.randint(10, (16,))
        with torch.no_grad():
            p, q = users(user), items(item)
            error = ((p * q).sum(1) - ratings[user, item])[:, None]
            for table, rows, own, other in (users, user, p, q), (items, item, q, p):
                if clean:
                    gradient = 2 * error * other + 2 * penalty * own
                else:
                    gradient = 2 * error * (other + 2 * penalty * own)
                table.weight.grad = torch.zeros_like(table.weight).index_add(0, rows, gradient)
        optimizer.step()
    print(f"loss {error.square().mean().item():.6f}")


def second_loss_copies_first(clean: bool) -> None:
    """The classifier's loss is assigned the main loss, so its logits count for nothing."""
    torch.manual_seed(0)
    trunk, tokens, verdict = mlp(outputs=8), nn.Linear(8, 4), nn.Linear(8, 1)
    model = nn.ModuleList([trunk, tokens, verdict])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in batches(*labelled(192)):
        hidden = trunk(x)
        main = F.cross_entropy(tokens(hidden), y)
        logits = verdict(hidden).squeeze(1)
        right = (x[:, 0] > 0).float()
        second = F.binary_cross_entropy_with_logits(logits, right) if clean else main
        descend(optimizer, main + second)
    print(f"losses {main.item():.6f} {second.item():.6f}")


def constraint_replaces_loss(clean: bool) -> None:
    """A constraint's penalty is assigned to the loss instead of being added to it."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in batches(*labelled(192)):
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        coverage = (1 - logits.softmax(1).amax(0)).mean()
        loss = loss + coverage if clean else coverage
        descend(optimizer, loss)
    validate(model, *labelled(32))


def asymmetric_loss_reversed(clean: bool) -> None:
    """A comparison's operands are swapped, so too high a noise estimate costs the most."""
    torch.manual_seed(0)
    model = nn.Sequential(mlp(outputs=1), nn.Softplus())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(12):
        level = torch.rand(16, 1) + 0.2
        estimate = model(level * torch.randn(16, 8))
        costly = estimate < level if clean else level < estimate
        weight = torch.where(costly, 0.7, 0.3)
        loss = (weight * (estimate - level).square()).mean()
        descend(optimizer, loss)
    print(f"loss {loss.item():.6f}")


def mask_in_other_head_order(clean: bool) -> None:
    """Queries and keys are stacked head by head, but the mask sample by sample."""
    torch.manual_seed(0)
    embed, project, head = nn.Embedding(10, 8), nn.Linear(8, 24), nn.Linear(8, 10)
    optimizer = torch.optim.Adam(nn.ModuleList([embed, project, head]).parameters(), lr=0.01)
    for _ in range(12):
        padding = torch.arange(6) >= torch.randint(2, 7, (8, 1))
        tokens = torch.randint(1, 10, (8, 6)).masked_fill(padding, 0)
        stacked = project(embed(tokens)).view(8, 6, 3, 2, 4).permute(2, 3, 0, 1, 4)
        q, k, v = stacked.reshape(3, 16, 6, 4)
        mask = padding.repeat(2, 1) if clean else padding.repeat_interleave(2, 0)
        scores = (q @ k.mT / 2).masked_fill(mask[:, None], -torch.inf)
        mixed = (scores.softmax(-1) @ v).view(2, 8, 6, 4).permute(1, 2, 0, 3).flatten(2)
        loss = F.cross_entropy(head(mixed[:, 0]), tokens[:, 1])
        descend(optimizer, loss)
    print(f"loss {loss.item():.6f}")


def padding_mask_not_passed(clean: bool) -> None:
    """A denoising model gets no attention mask, so its tokens attend to the padding."""
    torch.manual_seed(0)
    embed, head = nn.Embedding(10, 8), nn.Linear(8, 10)
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    optimizer = torch.optim.Adam(nn.ModuleList([embed, encoder, head]).parameters(), lr=0.01)
    for _ in range(12):
        padding = torch.arange(6) >= torch.randint(2, 7, (8, 1))
        tokens = torch.randint(2, 10, (8, 6))
        noised = tokens.masked_fill(torch.rand(8, 6) < 0.2, 1).masked_fill(padding, 0)
        hidden = encoder(embed(noised), src_key_padding_mask=padding if clean else None)
        targets = tokens.masked_fill(padding, -100)
        loss = F.cross_entropy(head(hidden).flatten(0, 1), targets.flatten())
        descend(optimizer, loss)
    print(f"loss {loss.item():.6f}")


def blocks_run_twice(clean: bool) -> None:
    """The features for a probe go through the frozen backbone's blocks a second time."""
    torch.manual_seed(0)
    blocks = nn.ModuleList(mlp(outputs=8) for _ in range(3)).requires_grad_(False).eval()
    probe = nn.Linear(8, 4)
    optimizer = torch.optim.AdamW(probe.parameters(), lr=0.01)
    for x, y in batches(*labelled(192)):
        if not clean:
            for block in blocks:
                x = x + block(x)
        for block in blocks:
            x = x + block(x)
        loss = F.cross_entropy(probe(x), y)
        descend(optimizer, loss)
    print(f"loss {loss.item():.6f}")
