"""Drives a trainer through a recipe, inside the worker, and records what it did."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._core.arrays import Array
from conformance._core.contract import Batch, Evaluation, Part, Trainer
from conformance._spec.models.network import BUFFERS, PARAMETERS
from conformance._spec.reference.operators import accuracy_range
from conformance._spec.sketch import sketch
from conformance._worker.trainers.monitored import MonitoredTrainer

if TYPE_CHECKING:
    from conformance._worker.replay.replayer import Replayer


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
    held_out = held_out_batch(batches, dtype)
    progress("first eval")
    evaluations = [runner.evaluate(held_out)]
    losses = []
    rows = {"parameters": [sketches(trainer, PARAMETERS)], "gradients": [], "buffers": []}
    for step, batch in enumerate(training_batches(batches, dtype)):
        progress(f"step {step + 1} of {steps}")
        losses.append(runner.train_step(batch))
        for name, row in step_sketches(trainer).items():
            rows[name].append(row)
    progress("last eval")
    evaluations.append(runner.evaluate(held_out))
    rows["logits"] = [result.logits for result in evaluations]
    scored = zip(evaluations, (0, steps), strict=True)
    numbers = {
        "losses": losses,
        "evaluations": [scores(result, held_out.labels, step) for result, step in scored],
        "breaches": breaches(trainer),
    }
    return numbers | conclusion(trainer), {name: np.array(x) for name, x in rows.items()}


def training_batches(batches: Mapping[str, Array], dtype: str) -> Iterator[Batch]:
    for step, labels in enumerate(batches["labels"]):
        taken = slice(batches["sizes"][step] if "sizes" in batches else None)
        yield Batch(batches["images"][step, taken].astype(dtype), np.array(labels[taken]))


def held_out_batch(batches: Mapping[str, Array], dtype: str) -> Batch:
    return Batch(batches["eval_images"].astype(dtype), np.array(batches["eval_labels"]))


def sketches(trainer: Trainer, names: Iterable[str], part: Part = "value") -> Array:
    return np.array([sketch(trainer.read(name, part)) for name in names])


def step_sketches(trainer: Trainer) -> dict[str, Array]:
    return {
        "gradients": sketches(trainer, PARAMETERS, "gradient"),
        "parameters": sketches(trainer, PARAMETERS),
        "buffers": sketches(trainer, BUFFERS),
    }


def scores(result: Evaluation, labels: Array, step: int) -> dict[str, Any]:
    return {
        "step": step,
        "loss": result.loss,
        "top1": result.top1,
        "top5": result.top5,
        "top1_range": accuracy_range(result.logits, labels, 1),
        "top5_range": accuracy_range(result.logits, labels, 5),
    }


def breaches(trainer: Trainer) -> list[dict[str, Any]]:
    return trainer.breaches if isinstance(trainer, MonitoredTrainer) else []


def conclusion(trainer: Trainer) -> dict[str, str]:
    checksum = 0
    for name in (*PARAMETERS, *BUFFERS):
        checksum = zlib.crc32(np.ascontiguousarray(trainer.read(name)).data, checksum)
    return {"state_checksum": f"{checksum:08x}", "evidence": trainer.evidence()}
