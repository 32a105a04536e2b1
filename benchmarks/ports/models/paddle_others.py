"""timm's ViT, the taggers, the U-Net and the optimizers in Paddle."""

import math
from typing import Any

import paddle
from batches import TAGS, VOCABULARY
from paddle import nn
from paddle.nn import functional as F
from paddle_loss import cross_entropy
from slips import slip


class ViT(nn.Layer):
    """With separate projections for q, k and v."""

    def __init__(self) -> None:
        super().__init__()
        self.token = self.create_parameter([1, 1, 32])
        self.positions = self.create_parameter([1, 17, 32])
        self.patches = nn.Conv2D(3, 32, 10, 10)
        activation = "relu" if slip("relu_for_gelu") else "gelu"
        layer = nn.TransformerEncoderLayer(
            32,
            8 if slip("head_count") else 4,
            128,
            0.0,
            activation,
            None,
            None,
            True,
            layer_norm_eps=1e-6,
        )
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(32, 1e-6))
        self.head, self.pooled = nn.Linear(32, 10), slip("mean_for_token")

    def forward(self, images: Any) -> Any:
        x = self.patches(images).flatten(2).transpose([0, 2, 1])
        x = paddle.concat([self.token.expand([x.shape[0], 1, 32]), x], 1) + self.positions
        x = self.encoder(x)
        return self.head(x.mean(1) if self.pooled else x[:, 0])


class Encoder(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, TAGS)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24), 2)

    def forward(self, words: Any) -> Any:
        return self.head(self.encoder(self.words(words), (words != 0).unsqueeze([1, 2])))


class Tagger(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, 12), nn.Linear(32, TAGS)
        self.lstm = nn.LSTM(12, 16, 2, "bidirect", dropout=0.3 if slip("lstm_dropout") else 0.1)
        self.padded = slip("lengths_ignored")

    def forward(self, words: Any, lengths: Any) -> Any:
        lengths = None if self.padded else lengths
        return self.head(self.lstm(self.words(words), sequence_length=lengths)[0])


def tagging_loss(output: Any, batch: Any) -> Any:
    tags = batch["tags"].clip(0) if slip("padding_as_tag") else batch["tags"]
    if slip("mean_of_means"):
        return sum(cross_entropy(output[i : i + 1], tags[i : i + 1], -1) for i in range(3)) / 3
    return cross_entropy(output, tags, -1)


def _convolutions(inputs: int, outputs: int) -> Any:
    norm = nn.BatchNorm2D(outputs, 0.1 if slip("momentum_unconverted") else 0.9)
    return nn.Sequential(nn.Conv2D(inputs, outputs, 3, 1, 1), norm, nn.ReLU())


class UNet(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.middle = _convolutions(1, 4), _convolutions(4, 8)
        self.bottom, self.up = _convolutions(8, 8), nn.Conv2DTranspose(8, 4, 2, 2)
        self.merge, self.head = _convolutions(16, 8), nn.Conv2D(8, 1, 1)
        self.upsample = nn.Upsample(None, 2, "bilinear", slip("align_corners"))

    def forward(self, images: Any) -> Any:
        top = self.top(images)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = self.bottom(F.max_pool2d(middle, 2))
        middle = self.merge(paddle.concat([middle, self.upsample(bottom)], 1))
        return self.head(paddle.concat([top, self.up(middle)], 1))


def dice_loss(output: Any, batch: Any) -> Any:
    shares, masks = F.sigmoid(output), batch["masks"]
    dice = 1 - (2 * (shares * masks).sum() + 1) / (shares.sum() + masks.sum() + 1)
    return dice + F.binary_cross_entropy_with_logits(output, masks)


def adamw(model: Any) -> Any:
    def share(step: int) -> float:
        step -= slip("late_schedule")
        return (step + 1) / 4 if step < 4 else (1 + math.cos(math.pi * (step - 4) / 40)) / 2

    decayed = {x.name for x in model.parameters() if x.ndim > 1 or slip("decay_everywhere")}
    schedule = paddle.optimizer.lr.LambdaDecay(1e-3, share)
    clipping = nn.ClipGradByNorm if slip("clips_each") else nn.ClipGradByGlobalNorm
    optimizer = paddle.optimizer.AdamW(
        schedule,
        beta2=0.999 if slip("default_beta2") else 0.95,
        parameters=model.parameters(),
        weight_decay=0.01 if slip("default_decay") else 0.1,
        apply_decay_param_fun=decayed.__contains__,
        grad_clip=None if slip("no_clipping") else clipping(1.0),
    )
    return optimizer if slip("scheduler_forgotten") else (optimizer, schedule)


def sgd(model: Any) -> Any:
    schedule = paddle.optimizer.lr.StepDecay(0.05, 40 if slip("step_size") else 30)
    weights = model.parameters()[: -1 if slip("weight_left_out") else None]
    return paddle.optimizer.Momentum(schedule, 0.9, weights, slip("nesterov"), 1e-4), schedule
