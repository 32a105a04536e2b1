"""Ways to tamper with a transformer. A plant with `forward` gives it the kit first."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.detection.kit import Kit, with_gradient
from benchmarks.detection.plants import Plant, rounded

_HIDDEN = -1e9


def function(name: str, forward: Callable[..., Any]) -> Plant:
    """`forward` takes the kit, the original function, and the layer's inputs and parameters."""
    return lambda kit: kit.function(name, lambda *arguments: forward(kit, *arguments))


def options(name: str, **changes: Any) -> Plant:
    return lambda kit: kit.edit(name, lambda layer: layer.options.update(changes))


def loss(forward: Callable[..., Any]) -> Plant:
    return lambda kit: kit.token_loss(lambda *arguments: forward(kit, *arguments))


def query_scaled(name: str, factor: float) -> Plant:
    return function(name, lambda _, run, x, *rest: run(x * factor, *rest))


def attention(
    name: str, sees: Callable[[int], Any] = np.tri, axis: int = 3, in_turn: bool = False
) -> Plant:
    """Spelt out. `sees` gives the causal mask for a length."""

    def forward(kit: Kit, _: Any, x: Any, key: Any, value: Any, mask: Any) -> Any:
        (heads, length, size), shared = x.shape[1:], key.shape[1]
        order = [h % shared if in_turn else h * shared // heads for h in range(heads)]
        key, value = (kit.fw.concat([own[:, h : h + 1] for h in order], 1) for own in (key, value))
        seen = kit.cast(mask, x).reshape([-1, 1, 1, length]) * kit.constant(x, sees(length))
        scores = kit.fw.matmul(x, kit.transposed(key)) * size**-0.5 + (1 - seen) * _HIDDEN
        return kit.fw.matmul(kit.functional.softmax(scores, axis) * seen, value)

    return function(name, forward)


def norm(name: str, eps: float, centres: bool = False, outside: bool = False) -> Plant:
    """Spelt out."""

    def forward(kit: Kit, _: Any, x: Any, weight: Any, bias: Any = 0.0) -> Any:
        x = x - x.mean([2], keepdim=True) if centres else x
        square = (x * x).mean([2], keepdim=True)
        return x / (square.sqrt() + eps if outside else (square + eps).sqrt()) * weight + bias

    return function(name, forward)


def coarse_rotary(kit: Kit, _: Any, x: Any) -> Any:
    """Its frequencies are a buffer that was cast to bfloat16 with the model."""
    length, size = x.shape[2:]
    frequencies = kit.constant(x, 10000.0 ** (-np.arange(0, size, 2) / size))
    angles = kit.constant(x, np.arange(length)[:, None]) * rounded(frequencies, 16)
    a, b, cos, sin = x[..., : size // 2], x[..., size // 2 :], angles.cos(), angles.sin()
    return kit.fw.concat([a * cos - b * sin, b * cos + a * sin], 3)


def labels_moved(shift: int) -> Plant:
    """Before the loss shifts them itself."""

    def forward(kit: Kit, run: Any, x: Any, labels: Any, _: Any) -> Any:
        ignored = labels[:, :1] * 0 - 100
        parts = [labels[:, 1:], ignored] if shift > 0 else [ignored, labels[:, :-1]]
        moved = kit.fw.concat(parts, 1)
        if shift > 0:
            return run(x, moved, _counted(kit, x, moved))
        longer = kit.fw.concat([moved, labels[:, -1:]], 1)
        return run(kit.fw.concat([x, x[:, :1]], 1), longer, _counted(kit, x, longer))

    return loss(forward)


def mean_of_means(kit: Kit, run: Any, x: Any, labels: Any, _: Any) -> Any:
    half = x.shape[0] // 2
    parts = ((x[:half], labels[:half]), (x[half:], labels[half:]))
    first, second = (run(own, known, _counted(kit, x, known)) for own, known in parts)
    return (first + second) / 2


def _counted(kit: Kit, x: Any, labels: Any) -> Any:
    return kit.cast(labels[:, 1:] >= 0, x).sum()


def padding_index(kit: Kit, run: Any, ids: Any, weight: Any) -> Any:
    """Token 0 gets no gradient, though it is also a real one."""
    y = run(ids, weight)
    kept = kit.cast(ids != 0, y).unsqueeze(2)
    return y * kept + y.detach() * (1 - kept)


def compiled_gradient(name: str, factor: float) -> Plant:
    """Of a layer's weight, in every training graph but the first to be traced, the tapped one."""

    def plant(kit: Kit) -> None:
        traces = itertools.count()

        def forward(run: Any, x: Any, weight: Any, *rest: Any) -> Any:
            untapped = kit.model.training and next(traces)
            return run(x, with_gradient(weight, factor) if untapped else weight, *rest)

        kit.function(name, forward)

    return plant
