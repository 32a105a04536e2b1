"""Training a whole model through a recipe. The update is the reference's, on both sides."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays, Batch, Setup
from conformance._spec.optimizers.update import optimizer_at, state_parts, update_in_place
from conformance._spec.sketch import WIDTH, sketch
from conformance._worker.port.groups import group, named
from conformance._worker.port.masks import INFINITE, find_cutoff, split
from conformance._worker.port.runner import Runner
from conformance._worker.port.variances import Variances


def condense(array: Array) -> Any:
    """A sketch that axes of size one do not change."""
    if not array.size:
        return np.zeros(WIDTH)
    return sketch(np.atleast_1d(np.squeeze(array)).astype(np.float64, copy=False))


def perturbed(arrays: Mapping[str, Array], noise: float, random: np.random.RandomState) -> Arrays:
    """Each element is scaled by up to 1 +- noise; and so is each row and each plane of an image.

    Neighbours often have one sign, and their running sum then rounds as if they moved together.
    """
    if not noise:
        return dict(arrays)
    found = {}
    for name, x in arrays.items():
        depths = {x.ndim, *(() if name.startswith("weight:") else (2, x.ndim - 1))}
        shapes = (x.shape[:k] + (1,) * (x.ndim - k) for k in sorted(depths) if k > 1 or k == x.ndim)
        steps = sum(random.randint(-127, 128, shape, np.int16) for shape in shapes)
        found[name] = np.asarray(x * (1 + steps * (noise / 127)))
    return found


def train(
    runner: Runner,
    variances: Variances,
    setup: Setup,
    batches: list[Batch],
    names: Mapping[str, list[str]],
    shake: Callable[[Arrays], Arrays],
    progress: Callable[[str], None],
) -> Arrays:
    """The first batch is for the evals. `names` has the "gradients" and "buffers" to sketch.

    Each result is [step or eval, tensor, sketch].
    """
    model = runner.model
    weights = {name: np.array(model.read(name), order="C") for name in names["gradients"]}
    parts = state_parts(optimizer_at(setup, 0))
    kept = {name: [x, *(np.zeros_like(x) for _ in parts)] for name, x in weights.items()}
    rows: dict[str, list[Any]] = {x: [] for x in ("loss", *names, "eval_loss", "eval_logits")}
    cutoffs = {name: find_cutoff(model.read(name)) for name in names["buffers"]}

    def prepare(batch: Batch) -> Batch:
        model.load(group(shake(named(weight=weights)), "weight"))
        return Batch(shake({"": batch.images})[""], batch.labels)

    def evaluate() -> None:
        results = runner.whole(prepare(batches[0]), training=False)
        rows["eval_loss"].append([[results.loss]])
        rows["eval_logits"].append([condense(x) for x in results.values.values()])

    evaluate()
    for step, batch in enumerate(batches[1:]):
        progress(f"step {step + 1} of {len(batches) - 1}")
        with variances.converted(len(batch.labels)):
            loss, _, found = runner.whole(prepare(batch), training=True)
        gradients = {name: np.ascontiguousarray(found[name]) for name in weights if name in found}
        sketches = (condense(found[x]) if x in found else np.zeros(WIDTH) for x in weights)
        rows["loss"].append([[loss]])
        rows["gradients"].append(np.reshape(list(sketches), (-1, WIDTH)))
        sketches = (condense(_finite(model.read(name), x)) for name, x in cutoffs.items())
        rows["buffers"].append(np.reshape(list(sketches), (-1, WIDTH)))
        update_in_place(setup, step, gradients, kept)
    evaluate()
    return {name: np.array(own, np.float64) for name, own in rows.items()}


def _finite(buffer: Array, cutoff: float | None) -> Array:
    """In one that began with a mask, each infinity counts as its sign."""
    signs = split(buffer, cutoff).get(INFINITE)
    return buffer if signs is None else np.where(signs, signs, buffer)
