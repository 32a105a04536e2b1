"""Training a whole model through a recipe. Without a user's optimizer, the reference updates it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays, Setup
from conformance._port.worker.groups import group, named
from conformance._port.worker.masks import INFINITE, find_cutoff, split
from conformance._port.worker.optimizer import UserOptimizer
from conformance._port.worker.runner import Runner
from conformance._port.worker.task import is_continuous
from conformance._port.worker.variances import Variances
from conformance._spec.optimizers.update import optimizer_at, state_parts, update_in_place
from conformance._spec.sketch import WIDTH, sketch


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


def perturbed_batch(batch: Arrays, perturb: Callable[[Arrays], Arrays]) -> Arrays:
    return batch | perturb({name: x for name, x in batch.items() if is_continuous(x)})


def train(
    runner: Runner,
    variances: Variances,
    update: Setup | UserOptimizer,
    batches: list[Arrays],
    names: Mapping[str, list[str]],
    perturb: Callable[[Arrays], Arrays],
    progress: Callable[[str], None],
) -> Arrays:
    """The first batch is for the evals.

    `names` has the "gradients" and "buffers" to sketch, and the "outputs" if not all of them.
    Each result is [step or eval, tensor, sketch].
    """
    model = runner.model
    weights = {name: np.array(model.read(name), order="C") for name in names["gradients"]}
    parts = state_parts(optimizer_at(update, 0)) if isinstance(update, Setup) else ()
    kept = {name: [x, *(np.zeros_like(x) for _ in parts)] for name, x in weights.items()}
    quantities = ("loss", "gradients", "buffers", "eval_loss", "eval_logits")
    rows: dict[str, list[Any]] = {x: [] for x in quantities}
    cutoffs = {name: find_cutoff(model.read(name)) for name in names["buffers"]}

    def note(quantity: str, arrays: Iterable[Array | None]) -> None:
        sketches = [np.zeros(WIDTH) if x is None else condense(x) for x in arrays]
        rows[quantity].append(np.reshape(sketches, (-1, WIDTH)))

    def prepare(batch: Arrays) -> Arrays:
        model.load(group(perturb(named(weight=weights)), "weight"))
        return perturbed_batch(batch, perturb)

    def evaluate() -> None:
        loss, values, _ = runner.whole(prepare(batches[0]), training=False)
        if not runner.task.pictures:
            # One model may flatten its logits where the other keeps the batch's axes.
            values = {k: x.reshape(-1, *x.shape[-1:]) if x.size else x for k, x in values.items()}
        rows["eval_loss"].append([[loss]])
        note("eval_logits", map(values.get, names.get("outputs", list(values))))

    evaluate()
    for step, batch in enumerate(batches[1:]):
        progress(f"step {step + 1} of {len(batches) - 1}")
        with variances.converted(batch):
            loss, _, found = runner.whole(prepare(batch), training=True)
        gradients = {name: np.ascontiguousarray(found[name]) for name in weights if name in found}
        rows["loss"].append([[loss]])
        note("gradients", map(found.get, weights))
        note("buffers", (_finite(model.read(name), x) for name, x in cutoffs.items()))
        if isinstance(update, Setup):
            update_in_place(update, step, gradients, kept)
        else:
            update.step(weights, gradients)
            update.advance()
            weights = {name: np.array(model.read(name), order="C") for name in weights}
    evaluate()
    return {name: np.array(own, np.float64) for name, own in rows.items()}


def _finite(buffer: Array, cutoff: float | None) -> Array:
    """In one that began with a mask, each infinity counts as its sign."""
    signs = split(buffer, cutoff).get(INFINITE)
    return buffer if signs is None else np.where(signs, signs, buffer)
