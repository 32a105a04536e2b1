"""Drives a trainer through a recipe, inside the worker, and records what it did."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._contract import Batch, Part, Trainer
from conformance._reference.network import BUFFERS, PARAMETERS
from conformance._reference.operators import accuracy_range
from conformance._runs.sketch import sketch

if TYPE_CHECKING:
    from conformance._contract import Array
    from conformance._replay.replayer import Replayer


def record(
    trainer: Trainer,
    replayer: Replayer | None,
    batches: Mapping[str, Array],
    dtype: str,
    progress: Callable[[str], None],
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Evaluate, train every step, and evaluate again. Return the run's numbers and tensors."""
    runner = replayer or trainer
    steps = len(batches["labels"])
    held_out = Batch(batches["eval_images"].astype(dtype), batches["eval_labels"])

    def sketches(names: Iterable[str], part: Part = "value") -> Array:
        return np.array([sketch(trainer.read(name, part)) for name in names])

    progress("first eval")
    evaluations = [runner.evaluate(held_out)]
    losses, parameters, gradients, buffers = [], [sketches(PARAMETERS)], [], []
    for step in range(steps):
        progress(f"step {step + 1} of {steps}")
        batch = Batch(batches["images"][step].astype(dtype), batches["labels"][step])
        losses.append(runner.train_step(batch))
        gradients.append(sketches(PARAMETERS, "gradient"))
        parameters.append(sketches(PARAMETERS))
        buffers.append(sketches(BUFFERS))
    progress("last eval")
    evaluations.append(runner.evaluate(held_out))

    checksum = 0
    for name in (*PARAMETERS, *BUFFERS):
        checksum = zlib.crc32(np.ascontiguousarray(trainer.read(name)).data, checksum)
    numbers = {
        "losses": losses,
        "evaluations": [
            {
                "step": step,
                "loss": result.loss,
                "top1": result.top1,
                "top5": result.top5,
                "top1_range": accuracy_range(result.logits, held_out.labels, 1),
                "top5_range": accuracy_range(result.logits, held_out.labels, 5),
            }
            for step, result in zip((0, steps), evaluations, strict=True)
        ],
        "state_checksum": f"{checksum:08x}",
        "evidence": trainer.evidence(),
    }
    return numbers, {
        "parameters": np.array(parameters),
        "gradients": np.array(gradients),
        "buffers": np.array(buffers),
        "logits": np.array([result.logits for result in evaluations]),
    }
