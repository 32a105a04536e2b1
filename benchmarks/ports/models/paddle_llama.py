"""Hugging Face's Llama in Paddle, with one projection for q, k and v and one for gate and up."""

from typing import Any

import paddle
from batches import VOCABULARY
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F
from paddle_loss import cross_entropy
from slips import slip


class RMSNorm(nn.Layer):
    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = self.create_parameter([32]), eps

    def forward(self, x: Any) -> Any:
        mean = x.square().mean(-1, keepdim=True)
        return self.weight * x * paddle.rsqrt(mean + self.variance_epsilon)


class Attention(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.qkv_proj = nn.Linear(32, 64, bias_attr=False)
        self.o_proj = nn.Linear(32, 32, bias_attr=False)
        self.slips = {x for x in ("scale", "interleaved", "tiled_heads", "kv_swapped") if slip(x)}

    def rotated(self, x: Any, angles: Any) -> Any:
        interleaved = "interleaved" in self.slips
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        pairs = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
        return paddle.stack(pairs, 4 if interleaved else 3).flatten(3)

    def forward(self, x: Any, angles: Any, mask: Any) -> Any:
        heads = self.qkv_proj(x).reshape([0, 0, 8, 8]).transpose([0, 2, 1, 3])
        q, k, v = heads.split([4, 2, 2], 1)
        if "kv_swapped" in self.slips:
            k, v = v, k
        q, k = self.rotated(q, angles), self.rotated(k, angles)
        if "tiled_heads" in self.slips:
            k, v = k.tile([1, 2, 1, 1]), v.tile([1, 2, 1, 1])
        else:
            k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = (
            paddle.matmul(q, k, transpose_y=True) * (32 if "scale" in self.slips else 8) ** -0.5
        )
        return self.o_proj((F.softmax(scores + mask) @ v).transpose([0, 2, 1, 3]).flatten(2))


class MLP(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(32, 96, bias_attr=False)
        self.down_proj = nn.Linear(48, 32, bias_attr=False)
        self.gate = F.gelu if slip("gelu_gate") else F.silu

    def forward(self, x: Any) -> Any:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(self.gate(gate) * up)


class Block(nn.Layer):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn, self.mlp = RMSNorm(), Attention(), MLP()
        self.post_attention_layernorm = RMSNorm(1e-5 if slip("norm_eps") and index else 1e-6)
        self.shortcut = float(bool(index) or not slip("no_shortcut"))

    def forward(self, x: Any, angles: Any, mask: Any) -> Any:
        x = self.shortcut * x + self.self_attn(self.input_layernorm(x), angles, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Rotary(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        base = 500000.0 if slip("rotary_base") else 10000.0
        rates = base ** (-paddle.arange(4, dtype="float32") / 4)
        self.register_buffer("inv_freq", rates, persistable=False)

    def forward(self, length: int) -> Any:
        return paddle.arange(length).astype(self.inv_freq.dtype).unsqueeze(1) * self.inv_freq


class Decoder(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens, self.rotary_emb = nn.Embedding(VOCABULARY, 32), Rotary()
        self.layers, self.norm = nn.LayerList(map(Block, range(2))), RMSNorm()
        self.recomputing, self.padding = False, not slip("padding_ignored")
        self.ahead = int(slip("sees_next"))

    def forward(self, ids: Any, padding: Any) -> Any:
        x, length = self.embed_tokens(ids), ids.shape[1]
        seen = paddle.tril(paddle.ones([length, length], x.dtype), self.ahead)
        if self.padding:
            seen = seen * padding.astype(x.dtype).unsqueeze([1, 2])
        angles, mask = self.rotary_emb(length), (seen - 1) * 1e9
        for layer in self.layers:
            x = recompute(layer, x, angles, mask) if self.recomputing else layer(x, angles, mask)
        return self.norm(x)


class Llama(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.lm_head = Decoder(), nn.Linear(32, VOCABULARY, bias_attr=False)
        self.shift = int(not slip("no_shift"))

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> Any:
        logits = self.lm_head(self.model(input_ids, attention_mask))
        rows = logits[:, : input_ids.shape[1] - self.shift]
        return cross_entropy(rows, labels[:, self.shift :]), logits


def recomputing() -> Llama:
    model = Llama()
    model.model.recomputing = True
    return model
