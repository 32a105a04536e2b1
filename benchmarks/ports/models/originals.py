"""The trusted side, in PyTorch: models from transformers and timm, an LSTM tagger and a U-Net."""

import math
from typing import Any

import torch
from batches import TAGS, VOCABULARY
from torch import nn
from torch.nn import functional as F

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 16}


def llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**_SIZES, intermediate_size=48, num_key_value_heads=2))


def bert() -> Any:
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(**_SIZES, intermediate_size=48))


def gpt2() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(**_SIZES))


def vit() -> Any:
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(40, 10, num_classes=10, embed_dim=32, depth=2, num_heads=4)


class Encoder(nn.Module):
    """With `nn.MultiheadAttention`."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, TAGS)
        layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, words: Any) -> Any:
        return self.head(self.encoder(self.words(words), src_key_padding_mask=words == 0))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, 12), nn.Linear(32, TAGS)
        self.lstm = nn.LSTM(12, 16, 2, batch_first=True, dropout=0.1, bidirectional=True)

    def forward(self, words: Any, lengths: Any) -> Any:
        packed = nn.utils.rnn.pack_padded_sequence(self.words(words), lengths, True, False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0])


def tagging_loss(output: Any, batch: Any) -> Any:
    return F.cross_entropy(output.flatten(0, 1), batch["tags"].flatten(), ignore_index=-1)


def _convolutions(inputs: int, outputs: int) -> Any:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.middle = _convolutions(1, 4), _convolutions(4, 8)
        self.bottom, self.up = _convolutions(8, 8), nn.ConvTranspose2d(8, 4, 2, 2)
        self.merge, self.head = _convolutions(16, 8), nn.Conv2d(8, 1, 1)

    def forward(self, images: Any) -> Any:
        top = self.top(images)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = self.bottom(F.max_pool2d(middle, 2))
        middle = self.merge(
            torch.cat([middle, F.interpolate(bottom, scale_factor=2, mode="bilinear")], 1)
        )
        return {"logits": self.head(torch.cat([top, self.up(middle)], 1))}


def dice_loss(output: Any, batch: Any) -> Any:
    shares, masks = output["logits"].sigmoid(), batch["masks"]
    dice = 1 - (2 * (shares * masks).sum() + 1) / (shares.sum() + masks.sum() + 1)
    return dice + F.binary_cross_entropy_with_logits(output["logits"], masks)


def warm_cosine(step: int) -> float:
    return (step + 1) / 4 if step < 4 else (1 + math.cos(math.pi * (step - 4) / 40)) / 2


def adamw(model: Any) -> Any:
    """No decay on norms and biases, clipping, a warm-up and a cosine."""
    weights = list(model.parameters())
    groups = [
        {"params": [x for x in weights if x.ndim > 1]},
        {"params": [x for x in weights if x.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.95), weight_decay=0.1)

    def clip(*_: Any) -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)

    optimizer.register_step_pre_hook(clip)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, warm_cosine)


def sgd(model: Any) -> Any:
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 30)
