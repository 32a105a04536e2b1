"""What a step and an eval from the stable state must give, and how far rounding moves that."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.arrays import batch_of
from conformance._core.contract import AnyBatch, Array, Arrays, Setup
from conformance._core.locations import PACKAGE
from conformance._runtime.worker.channel import load_message, save_message
from conformance._spec import winograd
from conformance._spec.conventions import BIASED_RUNNING_VARIANCE
from conformance._spec.models import model_of
from conformance._spec.models.model import Model
from conformance._spec.models.network import Hook, Network, Node, unchanged, winograd_layers
from conformance._spec.precision import in_short_format

EVAL_LOGITS = "logits"
_OF_THE_TARGET = ("mode", "dtype", "device", "threads", "graph_folder", "channels_last", "options")
"""The settings that the reference's results do not depend on."""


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
    def batch(self) -> AnyBatch:
        return batch_of(self.inputs)


def shared_expected(setup: Setup, size: int, seed: int, folder: Path) -> StableStep:
    """The first worker that needs it works it out, and leaves it in `folder` for later ones."""
    settings = {k: x for k, x in vars(setup).items() if k not in _OF_THE_TARGET}
    key = repr((settings, size, seed, winograd_layers(setup), np.__version__, _source_digest()))
    path = folder / f"stable-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # It may be missing, or cut off by a crash.
        with suppress(OSError, EOFError, ValueError):
            os.utime(path)
            return StableStep(**load_message(path))
        expected = work_out(setup, size, seed)
        try:
            save_message(path, vars(expected))
        except OSError:
            path.with_suffix(".partial").unlink(missing_ok=True)
    return expected


@cache
def _source_digest() -> str:
    """Of all the code that a stored state comes from."""
    paths = [x for name in ("_core", "_spec") for x in sorted((PACKAGE / name).rglob("*.py"))]
    return hashlib.sha256(b"".join(x.read_bytes() for x in (*paths, Path(__file__)))).hexdigest()


def work_out(setup: Setup, size: int, seed: int) -> StableStep:
    model = model_of(setup)
    values, batch = model.stable_state(setup, size, seed)
    tensors = with_inputs(model, values, batch, "float64")
    results = _eval_and_step(setup, tensors, batch, lambda node: node.operator, unchanged)
    biased = Network.of(setup, training=True, conventions=(BIASED_RUNNING_VARIANCE,)).track(tensors)

    results = {name: x.astype(np.float32) for name, x in results.items()}

    def rounded(x: Array) -> Array:
        return in_short_format(x, setup.precision)

    def noise(fast: Sequence[str] = (), mirrored: bool = False) -> Arrays:
        """The errors in low precision. The `fast` layers use Winograd's algorithm."""

        def roughest(node: Node) -> Any:
            own = node.operator
            return (
                _Winograd(own.padding, mirrored, rounded) if node.name in fast else own.roughest()
            )

        tensors = with_inputs(model, values, batch, "float32")
        rough = _eval_and_step(setup, tensors, batch, roughest, lambda _, x: rounded(x))
        errors = ((name, np.abs(rough[name] - x)) for name, x in results.items())
        return {name: np.array([x.max(), np.sqrt(np.square(x).mean())]) for name, x in errors}

    direct, wider = noise(), {}
    if fast := winograd_layers(setup):
        each = direct, noise(fast), noise(fast, mirrored=True)
        wider = {name: np.max([own[name] for own in each], axis=0) for name in results}
    return StableStep(values, batch._asdict(), results, biased, direct, wider)


def with_inputs(model: Model, values: Arrays, batch: AnyBatch, dtype: str) -> Arrays:
    tensors = (values | model.inputs_of(batch)).items()
    return {k: x.astype(dtype, copy=False) if x.dtype.kind == "f" else x for k, x in tensors}


def _eval_and_step(
    setup: Setup, tensors: Arrays, batch: AnyBatch, choose: Callable[[Node], Any], hook: Hook
) -> Arrays:
    """It leaves the step's outputs in `tensors`."""
    inference, training = (
        Network.of(setup, training=x).with_operators(choose) for x in (False, True)
    )
    inference.forward(evaluated := dict(tensors), hook)
    results = {EVAL_LOGITS: evaluated[output := training.model.output]}
    del evaluated
    results |= training.forward(tensors, hook) | {output: tensors[output]}
    return results | dict(training.backward(dict(tensors), batch, hook))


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
