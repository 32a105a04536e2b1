"""Turns a recipe into inputs that are the same bytes on every machine.

Only `RandomState`'s frozen integer and uniform streams and exactly rounded arithmetic are used:
no `log` or `exp`, whose last bit depends on the C library.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io.data import open_data
from conformance._io.guard import protect
from conformance._io.hub_config import config_notes
from conformance._io.inputs.epochs import Epochs
from conformance._io.inputs.feed import Feed
from conformance._io.inputs.photographs import Photographs
from conformance._io.inputs.scalars import make_setup, scheduled_rates
from conformance._io.inputs.tokens import DrawnTokens, Texts
from conformance._io.inputs.weights import make_weights
from conformance._io.recipes import Recipe
from conformance._io.recipes.length import golden_steps, in_steps
from conformance._io.recipes.rules import size_problem
from conformance._io.weights import weight_files

_Piece = tuple[str, tuple[int, ...], Iterable[Array]]
"""An array's name and shape, and its elements in parts."""

__all__ = ["golden_part", "inputs_digest", "make_inputs", "make_setup", "make_weights"]
__all__ += ["open_feed", "scheduled_rates", "weights_digest"]


@dataclass(frozen=True)
class Inputs:
    weights: dict[str, Array]
    batches: dict[str, Array]
    """Each field of a batch with a leading step axis, and the held-out batch's as ``eval_...``.

    If the steps' batches differ in size, they are padded with zeros, and there is ``sizes``.
    """

    def digest(self) -> str:
        return _digest(_whole(self.weights | self.batches))

    def save(self, folder: Path) -> None:
        """In a form that a worker reads with NumPy alone."""
        for name, arrays in (("weights", self.weights), ("batches", self.batches)):
            np.savez(folder / f"{name}.npz", **arrays)  # type: ignore[arg-type]


@contextmanager
def open_feed(recipe: Recipe) -> Iterator[Feed]:
    if not recipe.data.path:
        yield DrawnTokens(recipe) if recipe.config else Photographs(recipe)
        return
    if recipe.config:
        yield Texts(recipe)
        return
    with open_data(Path(recipe.data.path), recipe.model.classes) as catalogue:
        yield Epochs(recipe, catalogue)


def golden_part(recipe: Recipe) -> tuple[Recipe, list[str]]:
    """What the suite, `diagnose` and `export` take of a recipe, and what to tell the user."""
    if recipe.init.weights:
        protect(weight_files(Path(recipe.init.weights)))
    if not recipe.data.path:
        notes = config_notes(recipe.init.weights, recipe.architecture)
        return recipe, [f"{recipe.name}: {note}" for note in notes]
    with open_feed(recipe) as feed:
        part, whole = (x(recipe, feed.steps_per_epoch) for x in (golden_steps, in_steps))
    if problem := size_problem(part):
        raise CannotJudge(f"{recipe.name} is too large for anything but `run`: {problem}")
    cut = [f"taking the first {part.steps} of {whole.steps:,} steps"] * (part.steps < whole.steps)
    return part, [f"{recipe.name}: {note}" for note in (*feed.notes, *cut)]


def make_inputs(recipe: Recipe) -> Inputs:
    with open_feed(recipe) as feed:
        pieces = _batch_pieces(feed, recipe.steps)
        batches = {name: np.stack(list(rows)).reshape(shape) for name, shape, rows in pieces}
    return Inputs(make_weights(recipe), batches)


def inputs_digest(weights: Mapping[str, Array], feed: Feed, steps: int) -> str:
    """What `Inputs.digest` would be, without holding the batches."""
    return _digest(chain(_whole(weights), _batch_pieces(feed, steps)))


def weights_digest(weights: Mapping[str, Array]) -> str:
    return _digest(_whole(weights))


def _whole(arrays: Mapping[str, Array]) -> Iterator[_Piece]:
    return ((name, array.shape, [array]) for name, array in arrays.items())


def _batch_pieces(feed: Feed, steps: int) -> Iterator[_Piece]:
    """Each piece's rows must be taken before the next piece."""
    sizes, held_out = [feed.size(step) for step in range(steps)], feed.held_out()._asdict()
    widest, rows = max(sizes), {name: list[Array]() for name in held_out}
    first, *others = held_out

    def padded(x: Array) -> Array:
        return np.pad(x, [(0, widest - len(x))] + [(0, 0)] * (x.ndim - 1))

    def of_first() -> Iterator[Array]:
        """Images are too large to keep."""
        for batch in feed.training(0, steps):
            for name in others:
                rows[name].append(padded(getattr(batch, name)))
            yield padded(batch[0])

    for name, x in held_out.items():
        yield name, (steps, widest, *x.shape[1:]), of_first() if name == first else rows[name]
    yield from _whole({f"eval_{name}": x for name, x in held_out.items()})
    if min(sizes) < widest:
        yield from _whole({"sizes": np.array(sizes, np.int64)})


def _digest(pieces: Iterable[_Piece]) -> str:
    digest = hashlib.sha256()
    for name, shape, rows in pieces:
        digest.update(f"{name}{shape}".encode())
        for row in rows:
            digest.update(np.ascontiguousarray(row, row.dtype.newbyteorder("<")).data)
    return digest.hexdigest()[:16]
