"""A language model's batches: drawn from the seed, or cut from a user's text."""

import hashlib
from pathlib import Path

import numpy as np

from conformance._core.contract import IGNORED, Array, TokenBatch
from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Split
from conformance._io.data.text import open_tokenizer, read_documents
from conformance._io.hub_config import config_notes
from conformance._io.inputs.feed import Batches
from conformance._io.inputs.order import Shuffled
from conformance._io.recipes import Recipe
from conformance._spec.models.language import draw_tokens

_EVAL_SHARE, _MOST_FOR_EVAL = 10, 256
"""The last tenth of the rows is held out, up to so many."""


class DrawnTokens:
    steps_per_epoch = 0
    fingerprint = "drawn tokens"

    def __init__(self, recipe: Recipe) -> None:
        self.notes = config_notes(recipe.init.weights, recipe.architecture)
        self._recipe = recipe

    def size(self, step: int) -> int:
        return self._recipe.data.batch_size

    def training(self, start: int, stop: int) -> Batches:
        yield from map(self._draw, range(1 + start, 1 + stop))

    def validation(self) -> Batches:
        yield self.held_out()

    def held_out(self) -> TokenBatch:
        return self._draw(0)

    def _draw(self, number: int) -> TokenBatch:
        recipe, data = self._recipe, self._recipe.data
        random = np.random.RandomState([recipe.seed, 1, number])
        return draw_tokens(
            random, data.batch_size, data.sequence_length, recipe.config["vocabulary"]
        )


class Texts(Shuffled):
    """Each document is cut into rows, of which the last is padded."""

    def __init__(self, recipe: Recipe) -> None:
        data, length = recipe.data, recipe.data.sequence_length
        tokenizer = open_tokenizer(data.tokenizer, recipe.init.weights, recipe.config["vocabulary"])
        self._rows = [
            row
            for ids, prompt in read_documents(Path(data.path), tokenizer)
            for start in range(0, len(ids), length)
            # A row must have something to predict.
            if len((row := (ids[start : start + length], max(prompt - start, 0)))[0])
            > max(row[1], 1)
        ]
        if not self._rows:
            raise CannotJudge(f"{data.path} has no two tokens in a row to train on. Use more text.")
        held_out = min(len(self._rows) // _EVAL_SHARE, _MOST_FOR_EVAL)
        counts: dict[Split, int] = {"train": len(self._rows) - held_out, "eval": held_out}
        tokens = sum(len(ids) for ids, _ in self._rows)
        super().__init__(recipe, counts, f"{tokens:,} {tokenizer.unit}", "rows")
        self.notes += config_notes(recipe.init.weights, recipe.architecture)
        digest = hashlib.sha256()
        for ids, prompt in self._rows:
            digest.update(f"{len(ids)} {prompt}".encode() + ids.astype("<i4").tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def _sample(self, split: Split, number: int, random: object) -> Array:
        ids, prompt = self._rows[number + self._counts["train"] * (split == "eval")]
        fields = np.zeros((3, self._data.sequence_length), np.int64)
        fields[0, : len(ids)], fields[1, : len(ids)], fields[2] = ids, 1, IGNORED
        fields[2, prompt : len(ids)] = ids[prompt:]
        return fields
