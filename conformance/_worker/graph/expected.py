"""What a step and an eval from the stable state must give, and how far rounding moves that."""

from __future__ import annotations

import fcntl
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.arrays import Array, Arrays
from conformance._core.contract import Batch, Setup
from conformance._core.layers import IMAGES, LOGITS
from conformance._spec import winograd
from conformance._spec.conventions import BIASED_RUNNING_VARIANCE
from conformance._spec.models import passes
from conformance._spec.models.network import Node, resnet50
from conformance._spec.models.stable_state import stable_state, winograd_layers
from conformance._spec.precision import DROPPED_BITS, shorten
from conformance._spec.reference import operators as ops
from conformance._worker.trainers.parallel import flatten

EVAL_LOGITS = "logits"


@dataclass(frozen=True)
class StableStep:
    values: Arrays
    inputs: Arrays
    results: Arrays
    """By name: the new buffers, the parameters' gradients, and the logits of both passes."""
    biased: Arrays
    """The new buffers under `BIASED_RUNNING_VARIANCE`."""
    noise: Arrays
    """For each result, the largest and the root mean square error of a low-precision step."""
    winograd_noise: Arrays = field(default_factory=dict)
    """The same with Winograd's convolutions, where the device may use them."""

    @property
    def batch(self) -> Batch:
        return Batch(**self.inputs)


def shared_expected(setup: Setup, size: int, seed: int, scratch: Path) -> StableStep:
    """The first worker that needs it works it out, and leaves it in `scratch` for the others."""
    sizes = size, setup.image_size, setup.classes, setup.ranks, setup.accumulation
    rounding = setup.precision, winograd_layers(setup)
    key = repr((seed, sizes, setup.bn_eps, setup.bn_momentum, rounding))
    folder = scratch / f"stable-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            expected, partial = work_out(setup, size, seed), folder.with_suffix(".partial")
            # Not one archive, whose checksums would take as long as a step.
            for name, array in flatten(vars(expected)).items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                np.save(partial / f"{name}.npy", array)
            partial.replace(folder)
            return expected
    return StableStep(
        **{x.name: {y.stem: np.load(y) for y in x.iterdir()} for x in folder.iterdir()}
    )


def work_out(setup: Setup, size: int, seed: int) -> StableStep:
    values, batch = stable_state(setup, size, seed)
    training, inference = (resnet50(setup, training=x) for x in (True, False))
    tensors = with_images(values, batch, "float64")
    logits = _evaluate(inference, tensors, passes.unchanged)
    results = _step(training, tensors, batch, passes.unchanged) | {EVAL_LOGITS: logits}
    biased: Arrays = {}
    for layer in resnet50(setup, training=True, conventions=(BIASED_RUNNING_VARIANCE,)):
        biased |= passes.track(layer, tensors)

    results = {name: x.astype(np.float32) for name, x in results.items()}

    def noise(fast: Sequence[str] = (), mirrored: bool = False) -> Arrays:
        rough = _rough_results(setup, values, batch, fast, mirrored)
        errors = ((name, np.abs(rough[name] - x)) for name, x in results.items())
        return {name: np.array([x.max(), np.sqrt(np.square(x).mean())]) for name, x in errors}

    direct, wider = noise(), {}
    if fast := winograd_layers(setup):
        each = direct, noise(fast), noise(fast, mirrored=True)
        wider = {name: np.max([own[name] for own in each], axis=0) for name in results}
    return StableStep(values, batch._asdict(), results, biased, direct, wider)


def _rough_results(
    setup: Setup, values: Arrays, batch: Batch, fast: Sequence[str], mirrored: bool
) -> Arrays:
    """In low precision. The `fast` layers use Winograd's algorithm."""
    bits = DROPPED_BITS.get(setup.precision)

    def rounded(x: Array) -> Array:
        return shorten(x, bits, nearest=True).astype(np.float32) if bits else x

    def roughened(layer: Node) -> Node:
        if layer.name in fast and isinstance(layer.operator, ops.Conv):
            return replace(layer, operator=_Winograd(layer.operator.padding, mirrored, rounded))
        return _with_plain_sums(layer)

    training, inference = (
        [roughened(x) for x in resnet50(setup, training=mode)] for mode in (True, False)
    )
    tensors = with_images(values, batch, "float32")
    logits = _evaluate(inference, tensors, lambda _, x: rounded(x))
    return {EVAL_LOGITS: logits} | _step(training, tensors, batch, lambda _, x: rounded(x))


def with_images(values: Arrays, batch: Batch, dtype: str) -> Arrays:
    return {k: x.astype(dtype, copy=False) for k, x in (values | {IMAGES: batch.images}).items()}


def _evaluate(layers: list[Node], tensors: Arrays, hook: passes.Hook) -> Array:
    passes.forward(layers, own := dict(tensors), hook)
    return own[LOGITS]


def _step(layers: list[Node], tensors: Arrays, batch: Batch, hook: passes.Hook) -> Arrays:
    results = passes.forward(layers, tensors, hook) | {LOGITS: tensors[LOGITS]}
    (dlogits,) = ops.CrossEntropy().backward(1.0, tensors[LOGITS], batch.labels)
    return results | dict(passes.backward(layers, dict(tensors), dlogits, hook))


@dataclass(frozen=True)
class _Winograd:
    padding: int
    mirrored: bool
    rounded: Callable[[Array], Array]

    def forward(self, x: Array, weight: Array) -> Any:
        return self._compute(winograd.of_output(x, weight, self.padding))

    def backward(self, dy: Array, x: Array, weight: Array) -> tuple[Any, Any]:
        dx = self._compute(winograd.of_input_gradient(dy, weight, self.padding))
        return dx, self._compute(winograd.of_weight_gradient(dy, x, self.padding))

    def _compute(self, products: winograd.Products) -> Any:
        return (products.mirrored if self.mirrored else products)(self.rounded)


class _PlainBatchNorm(ops.BatchNorm):
    """The least exact right way: running sums, and the variance as mean(x^2) - mean(x)^2."""

    def centre(self, x: Array) -> tuple[Any, Any, Any]:
        rows = x.swapaxes(0, 1).reshape(x.shape[1], -1)
        mean, square = (y.cumsum(axis=1)[:, -1] / rows.shape[1] for y in (rows, rows * rows))
        return x - ops.channels(mean), mean, np.maximum(square - mean * mean, 0)


class _PlainShards(ops.ShardedBatchNorm):
    @property
    def plain(self) -> ops.BatchNorm:
        return _PlainBatchNorm(self.eps, self.momentum)


def _with_plain_sums(layer: Node) -> Node:
    if not isinstance(layer.operator, ops.BatchNorm):
        return layer
    return replace(layer, operator=_PlainShards(**vars(layer.operator)))
