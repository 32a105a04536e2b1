"""What a fault is, and those of ResNet-50 that take more than a line to plant."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.detection.kit import Kit, with_gradient

Plant = Callable[[Kit], None]


@dataclass(frozen=True)
class Fault:
    plant: Plant
    phase: str
    where: str
    cause: str | None
    """Words of the right cause. None if the diagnosis has no words for it, which is a miss."""
    step: int = 0
    recipe: str = "smoke"
    not_on: tuple[str, ...] = ()
    """Prefixes of the targets in which it cannot exist."""
    compiled: bool = False
    """It exists only in a static target's untapped graph."""


def setting(name: str, **settings: Any) -> Plant:
    return lambda kit: kit.edit(name, lambda layer: kit.set(layer, **settings))


def layer(name: str, forward: Callable[..., Any]) -> Plant:
    """`forward` takes the kit, the original forward, the layer and its input."""
    return lambda kit: kit.forward(name, lambda *arguments: forward(kit, *arguments))


def rounded(x: Any, dropped_bits: int) -> Any:
    """Veltkamp's splitting rounds to the nearest shorter float. The gradient passes through."""
    wide = x * (2.0**dropped_bits + 1)
    return x + (wide - (wide - x) - x).detach()


def _statistics(x: Any) -> tuple[Any, Any, int]:
    mean = x.mean([0, 2, 3], keepdim=True)
    variance = ((x - mean) * (x - mean)).mean([0, 2, 3], keepdim=True)
    return mean, variance, x.shape[0] * x.shape[2] * x.shape[3]


def _affine(norm: Any, z: Any) -> Any:
    return z * norm.weight.reshape([1, -1, 1, 1]) + norm.bias.reshape([1, -1, 1, 1])


def batch_norm(name: str, flaw: str) -> Plant:
    def forward(kit: Kit, original: Any, norm: Any, x: Any) -> Any:
        if norm.training == flaw.startswith("eval"):
            return original(x)
        mean, variance, count = _statistics(x)
        tracked = x
        if flaw == "biased_buffer":
            tracked = mean + (x - mean) * (1 - 1 / count) ** 0.5
        elif flaw == "unbiased":
            variance = variance * (count / (count - 1))
        elif flaw == "constant_statistics":
            mean, variance = mean.detach(), variance.detach()
        elif flaw == "eval_eps":
            mean, variance = (getattr(norm, key).reshape([1, -1, 1, 1]) for key in kit.running)
            variance = variance + (1e-3 - 1e-5)
        std = variance.sqrt() + 1e-5 if flaw == "eps_outside" else (variance + 1e-5).sqrt()
        y = _affine(norm, (x - mean) / std)
        # In training the real layer still runs, for its buffers.
        return y + 0 * original(tracked) if norm.training else y

    return layer(name, forward)


def stride_on_first_convolution(kit: Kit) -> None:
    """ResNet v1 in place of v1.5."""
    setting("layer2.0.conv1", stride=[2, 2])(kit)
    setting("layer2.0.conv2", stride=[1, 1])(kit)


def same_padding(kit: Kit, original: Any, conv: Any, x: Any) -> Any:
    return kit.conv(kit.functional.pad(x, [0, 2, 0, 2]), conv.weight, stride=2, padding=0)


def reflect_padding(kit: Kit, original: Any, conv: Any, x: Any) -> Any:
    return kit.conv(kit.functional.pad(x, [1] * 4, mode="reflect"), conv.weight, padding=0)


def flipped_in_backward(kit: Kit, original: Any, conv: Any, x: Any) -> Any:
    wrong = kit.conv(x, kit.fw.flip(conv.weight.detach(), [2, 3]))
    return original(with_gradient(x, 0)) + (wrong - wrong.detach())


def last_column(factor: float) -> Callable[..., Any]:
    """A vectorised loop that mishandles its tail."""

    def forward(kit: Kit, original: Any, module: Any, x: Any) -> Any:
        y = original(x)
        return y * kit.constant(y, np.array([1.0] * (y.shape[3] - 1) + [factor]))

    return forward


def weight_gradient(name: str, factor: float) -> Plant:
    return layer(name, lambda kit, _, conv, x: kit.conv(x, with_gradient(conv.weight, factor)))


def label_smoothing(kit: Kit) -> None:
    def loss(original: Any, logits: Any, labels: Any) -> Any:
        return 0.9 * original(logits, labels) - 0.1 * kit.functional.log_softmax(logits, 1).mean()

    kit.loss(loss)


def decoupled_decay(kit: Kit) -> None:
    def shrink() -> None:
        for parameter in kit.trained():
            kit.scale(parameter, 1 - 0.01 * 1e-4)

    kit.optimizer(decay=0)
    kit.after_step(shrink)


def from_step_five(kit: Kit) -> None:
    steps = itertools.count()
    kit.after_step(lambda: kit.scale(kit.model.fc.weight, 0.999 if next(steps) >= 5 else 1.0))
