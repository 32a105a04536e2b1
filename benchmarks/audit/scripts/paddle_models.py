"""Trains one of Paddle's own models on random data, and prints each loss exactly.

python paddle_models.py MODEL [OPTIMIZER] [static | sot | bfloat16]
"""

import sys
from typing import Any

import paddle
from paddle import nn, optimizer
from paddle.vision import models


class Sequence(nn.Layer):
    def __init__(self, body: Any) -> None:
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(50, 32), body, nn.Linear(32, 10)

    def forward(self, tokens: Any) -> Any:
        hidden = self.body(self.embedding(tokens))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


def build(name: str) -> tuple[Any, Any]:
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, activation="gelu")
        return Sequence(nn.TransformerEncoder(layer, 2)), paddle.randint(0, 50, [4, 12])
    if name == "lstm":
        return Sequence(nn.LSTM(32, 32, 2)), paddle.randint(0, 50, [4, 12])
    shape = [4, 1, 28, 28] if name == "LeNet" else [4, 3, 64, 64]
    return getattr(models, name)(num_classes=10), paddle.randn(shape)


name, rule, mode = [*(x for x in sys.argv[1:] if not x.isdigit()), "", ""][:3]
paddle.seed(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 0)
model, x = build(name)
labels = paddle.randint(0, 10, [4])
if mode in ("static", "sot"):
    model = paddle.jit.to_static(model, full_graph=mode == "static")
update = getattr(optimizer, rule or "Momentum")(
    learning_rate=1e-3,
    parameters=model.parameters(),
    weight_decay=0.01,
    grad_clip=nn.ClipGradByGlobalNorm(1.0),
)
for step in range(3):
    with paddle.amp.auto_cast(mode == "bfloat16", dtype="bfloat16"):
        loss = nn.functional.cross_entropy(model(x), labels)
    loss.backward()
    update.step()
    update.clear_grad()
    print(f"step {step} loss {loss.item().hex()}")
