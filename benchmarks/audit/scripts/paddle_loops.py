"""Right Paddle training loops of many shapes. Each prints its losses exactly.

python paddle_loops.py NAME
"""

import sys
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn, optimizer

paddle.seed(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 0)
np.random.seed(0)
X, LABELS = paddle.randn([16, 8]), paddle.randint(0, 4, [16])
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1D(16), nn.Tanh(), nn.Linear(16, 4))


def finish(loss: Any, update: Any) -> None:
    loss.backward()
    update.step()
    update.clear_grad()
    print(loss.item().hex())


def high_level() -> None:
    trainer = paddle.Model(model)
    update = optimizer.Adam(optimizer.lr.StepDecay(0.01, 1), parameters=model.parameters())
    trainer.prepare(update, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    data = paddle.io.TensorDataset([X, LABELS.unsqueeze(1)])
    trainer.fit(data, data, batch_size=8, epochs=2, verbose=0)


def loader() -> None:
    data = list(zip(X.numpy(), LABELS.numpy(), strict=True))
    rate = optimizer.lr.LinearWarmup(optimizer.lr.CosineAnnealingDecay(0.1, 9), 2, 0, 0.1)
    update = optimizer.Momentum(rate, parameters=model.parameters(), use_nesterov=True)
    for x, labels in paddle.io.DataLoader(data, batch_size=4, shuffle=True, num_workers=1):
        finish(F.cross_entropy(model(x), labels), update)
        rate.step()


def accumulation() -> None:
    groups = [
        {"params": model[0].parameters(), "learning_rate": 0.1, "weight_decay": 0.1},
        {"params": model[1:].parameters(), "beta1": 0.8},
    ]
    update = optimizer.AdamW(0.01, parameters=groups, grad_clip=nn.ClipGradByNorm(0.1))
    for _ in range(3):
        F.cross_entropy(model(X[:8]), LABELS[:8]).backward()
        finish(F.cross_entropy(model(X[8:]), LABELS[8:]), update)


def groups() -> None:
    own = [
        {"params": model[0].parameters(), "learning_rate": 0.1, "weight_decay": 0.1},
        {"params": model[1:].parameters(), "beta1": 0.8},
    ]
    update = optimizer.AdamW(0.01, parameters=own, apply_decay_param_fun=lambda x: ".w" in x)
    for _ in range(3):
        finish(F.cross_entropy(model(X), LABELS), update)


def by_hand() -> None:
    for _ in range(3):
        (loss := F.cross_entropy(model(X), LABELS)).backward()
        with paddle.no_grad():
            for weight in (x for x in model.parameters() if x.grad is not None):
                weight.set_value(weight - 0.1 * weight.grad)
        model.clear_gradients()
        print(loss.item().hex())


def functional() -> None:
    weight = paddle.randn([8, 4])
    for _ in range(3):
        weight.stop_gradient = False
        (gradient,) = paddle.grad(loss := F.cross_entropy(X @ weight, LABELS), weight)
        weight = (weight - 0.1 * gradient).detach()
        print(loss.item().hex())


def adversarial() -> None:
    critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    first, second = (optimizer.Adam(0.01, parameters=x.parameters()) for x in (critic, model))
    for _ in range(2):
        fake = model(X)
        (mixed := (fake.detach() + X[:, :4]) / 2).stop_gradient = False
        (slope,) = paddle.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.square().sum(1) - 1).square().mean()
        finish(critic(fake.detach()).mean() - critic(X[:, :4]).mean() + penalty, first)
        finish(-critic(fake).mean(), second)
        first.clear_grad()


def averaged() -> None:
    update = optimizer.SGD(0.1, parameters=model.parameters(), weight_decay=0.01)
    means = [x.detach().clone() for x in model.parameters()]
    model[0].weight.register_hook(lambda gradient: gradient.clip(-0.01, 0.01))
    for _ in range(3):
        model.train()
        (loss := F.cross_entropy(model(X), LABELS)).backward()
        update.minimize(loss)
        update.clear_grad()
        model.eval()
        with paddle.no_grad():
            for mean, weight in zip(means, model.parameters(), strict=True):
                mean.lerp_(weight, 0.1)
            print(loss.item().hex(), paddle.metric.accuracy(model(X), LABELS[:, None]).item())


def tied() -> None:
    table = nn.Embedding(4, 8)
    transformer = nn.Transformer(8, 2, 1, 1, 16)
    update = optimizer.AdamW(0.01, parameters=table.parameters() + transformer.parameters())
    tokens, mask = LABELS.reshape([2, 8]), transformer.generate_square_subsequent_mask(8)
    for _ in range(3):
        hidden = transformer(table(tokens), table(tokens), tgt_mask=mask)
        logits = paddle.matmul(hidden, table.weight, transpose_y=True)
        finish(F.cross_entropy(logits, tokens), update)


def quasi_newton() -> None:
    update = optimizer.LBFGS(0.1, 3, parameters=model[0].parameters())

    def closure() -> Any:
        update.clear_grad()
        (loss := model[0](X).square().mean()).backward()
        return loss

    for _ in range(3):
        print(update.step(closure).item().hex())


def static_function() -> None:
    def loss_of(x: Any, labels: Any) -> Any:
        y = model(x)
        if y.mean() > 0:
            y = y * 2
        for _ in range(2):
            y = y + paddle.ones([4]) * y.tanh()
        return {"loss": F.cross_entropy(y, labels), "best": y.argmax(1)}

    compiled = paddle.jit.to_static(loss_of, full_graph=True)
    update = optimizer.SGD(0.1, parameters=model.parameters())
    for _ in range(3):
        finish(compiled(X, LABELS)["loss"], update)


def static_twice() -> None:
    compiled = paddle.jit.to_static(model, [paddle.static.InputSpec([None, 8])], full_graph=True)
    update = optimizer.SGD(0.1, parameters=model.parameters())
    for _ in range(3):
        finish(F.mse_loss(compiled(X[:6]).mean(0), compiled(X[6:]).tanh().mean(0)), update)


def speech() -> None:
    update = optimizer.Adam(0.01, parameters=model.parameters())
    labels, lengths = paddle.to_tensor([[1, 2], [3, 1]], "int32"), paddle.to_tensor([8, 7])
    for _ in range(3):
        logits = model(X).reshape([8, 2, 4])
        finish(F.ctc_loss(logits, labels, lengths, paddle.to_tensor([2, 2])), update)


def confident(static: bool = False) -> None:
    """Rounding is large beside the gradient of a softmax that is nearly 0 or 1."""
    head, labels = nn.Linear(4, 4), LABELS.reshape([2, 8])
    head.weight.set_value(12 * paddle.eye(4))

    def loss_of(x: Any) -> Any:
        own = head(x)[:, :, None]
        mixed = F.scaled_dot_product_attention(own, own, own)[:, :, 0]
        return F.cross_entropy(mixed, labels) + F.softmax(head(x))[..., 0].mean()

    run = paddle.jit.to_static(loss_of, full_graph=True) if static else loss_of
    update = optimizer.SGD(0.1, parameters=head.parameters())
    for _ in range(3):
        finish(run(F.one_hot(labels, 4)), update)


def static_confident() -> None:
    confident(static=True)


def double() -> None:
    model.to(dtype="float64")
    update = optimizer.Adam(0.01, parameters=model.parameters())
    for _ in range(3):
        finish(F.cross_entropy(model(X.astype("float64")), LABELS), update)


globals()[sys.argv[1]]()
