"""Hugging Face's BERT for masked language modelling and GPT-2 in Paddle, under other names."""

from typing import Any

import paddle
from batches import VOCABULARY
from paddle import nn
from paddle.nn import functional as F
from paddle_loss import cross_entropy
from slips import slip


class Head(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.transform, self.norm = nn.Linear(32, 32), nn.LayerNorm(32, 1e-12)
        self.bias, self.tanh = self.create_parameter([VOCABULARY]), slip("tanh_gelu")

    def forward(self, x: Any, words: Any) -> Any:
        x = self.norm(F.gelu(self.transform(x), self.tanh))
        return paddle.matmul(x, words, transpose_y=True) + self.bias


class Bert(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.types = nn.Embedding(VOCABULARY, 32), nn.Embedding(2, 32)
        self.positions = nn.Embedding(16, 32)
        self.norm = nn.LayerNorm(32, 1e-5 if slip("default_eps") else 1e-12)
        self.dropout = nn.Dropout(0.2 if slip("dropout_rate") else 0.1)
        layer = nn.TransformerEncoderLayer(32, 4, 48, 0.1, "gelu", 0.1, 0.0, layer_norm_eps=1e-12)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), Head()
        self.first, self.typed = int(slip("positions_from_1")), float(not slip("no_types"))

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        # Paddle's own padding index would give zeros, where torch's only stops the gradient.
        words, padding = self.words(input_ids), (input_ids == 0).unsqueeze(2)
        words = paddle.where(padding, words.detach(), words)
        x = words + self.typed * self.types(token_type_ids)
        x = x + self.positions(self.first + paddle.arange(input_ids.shape[1]))
        mask = (attention_mask.astype(x.dtype).unsqueeze([1, 2]) - 1) * 1e9
        return self.head(self.encoder(self.dropout(self.norm(x)), mask), self.words.weight)


def masked_loss(output: Any, batch: Any) -> Any:
    if slip("mean_counts_ignored") or slip("summed_loss"):
        reduction = "sum" if slip("summed_loss") else "mean"
        return F.cross_entropy(output.flatten(0, 1), batch["labels"].flatten(), reduction=reduction)
    return cross_entropy(output, batch["labels"])


class GPT2Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(32), nn.MultiHeadAttention(32, 4, 0.1)
        self.norm2, self.drop = nn.LayerNorm(32), nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(True), nn.Linear(128, 32))

    def forward(self, x: Any, mask: Any) -> Any:
        x = x + self.drop(self.attention(self.norm1(x), attn_mask=mask))
        return x + self.drop(self.mlp(self.norm2(x)))


class GPT2(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, 32), nn.Embedding(16, 32)
        self.blocks, self.norm = nn.LayerList([GPT2Block(), GPT2Block()]), nn.LayerNorm(32)
        self.head = nn.Linear(32, VOCABULARY, bias_attr=False) if slip("untied") else None

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> Any:
        length = input_ids.shape[1]
        x = self.words(input_ids) + self.positions(paddle.arange(length))
        x = F.dropout(x, 0.1, training=self.training)
        padding = attention_mask.astype(x.dtype).unsqueeze([1, 2])
        mask = (paddle.tril(paddle.ones([length, length], x.dtype)) * padding - 1) * 1e9
        for block in self.blocks:
            x = block(x, mask)
        x = self.norm(x)
        logits = self.head(x) if self.head else x.matmul(self.words.weight, transpose_y=True)
        loss = cross_entropy(logits[:, :-1], labels[:, 1:])
        return {"logits": logits, "loss": loss}
