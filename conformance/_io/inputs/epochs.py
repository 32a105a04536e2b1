"""Batches from a user's data set, shuffled anew each epoch and prepared in the background."""

import hashlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from conformance._core.contract import Array, Batch
from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Catalogue, Split
from conformance._io.data.decoding import decode
from conformance._io.inputs.feed import Batches
from conformance._io.inputs.views import view, view_less_mean
from conformance._io.recipes import Recipe
from conformance._spec.models import find_model

_AHEAD = 3
"""Batches in the making, each on a thread of its own."""


class Epochs:
    def __init__(self, recipe: Recipe, catalogue: Catalogue) -> None:
        data, counts = recipe.data, catalogue.counts
        self._data, self._seed, self._catalogue = data, recipe.seed, catalogue
        self._eval_split: Split = "eval" if counts["eval"] else "train"
        self._count = min(counts["train"], data.limit or counts["train"])
        available = counts["eval"] or self._count
        self._eval_count = min(available, data.eval_limit or available)
        self._eval_size = data.eval_batch_size or data.batch_size
        self.fingerprint = catalogue.fingerprint()
        shards = recipe.parallel.shards
        self._used = self._count - self._count % shards
        self.steps_per_epoch = -(-self._used // data.batch_size)
        self.notes = [
            f"{catalogue.kind}: {_share(self._count, counts['train'])} training images, "
            + f"{_share(self._eval_count, available)} for eval"
            + " (training images, as there is no validation set)" * (not counts["eval"]),
            catalogue.describe_classes(),
            *catalogue.notes,
        ]
        if left := self._count % shards:
            self.notes.append(f"each epoch leaves out {left}, so that its batches split evenly")
        if not self._used:
            raise CannotJudge(f"there are fewer images than the {shards} parts of a batch.")
        too_few = find_model(recipe.model.name).shard_problem(1, data.image_size)
        if too_few and self._used % data.batch_size == shards:
            if self._used == shards:
                raise CannotJudge(
                    f"one image of {data.image_size} px is too few to train on. Use more."
                )
            self.steps_per_epoch -= 1
            last = "image joins" if shards == 1 else f"{shards} images join"
            self.notes.append(f"each epoch's last {last} the batch before it")
        if catalogue.mean is not None and data.image_size > catalogue.mean.shape[1]:
            raise CannotJudge("mean.bin is 256 px wide. Lower --image-size, or move it away.")

    def size(self, step: int) -> int:
        return len(self._positions(step))

    def training(self, start: int, stop: int) -> Batches:
        return _prefetched(self._training_batch, range(start, stop))

    def validation(self) -> Batches:
        return _prefetched(self._eval_batch, range(0, self._eval_count, self._eval_size))

    def held_out(self) -> Batch:
        return self._eval_batch(0)

    def _positions(self, step: int) -> range:
        index, size = step % self.steps_per_epoch, self._data.batch_size
        last = index == self.steps_per_epoch - 1
        return range(index * size, self._used if last else (index + 1) * size)

    def _training_batch(self, step: int) -> Batch:
        epoch, pairs = step // self.steps_per_epoch, []
        for position in self._positions(step):
            chosen = shuffled(position, self._count, f"{self._seed} epoch {epoch}")
            random = np.random.RandomState([self._seed, 2, epoch, position])
            pairs.append(self._prepare("train", chosen, random))
        return _stacked(pairs)

    def _eval_batch(self, start: int) -> Batch:
        positions = range(start, min(start + self._eval_size, self._eval_count))
        return _stacked([self._prepare(self._eval_split, x, None) for x in positions])

    def _prepare(
        self, split: Split, position: int, random: np.random.RandomState | None
    ) -> tuple[Array, int]:
        # Through a fixed permutation, so that the first few of a sorted data set are a fair sample.
        catalogue = self._catalogue
        number = shuffled(position, catalogue.counts[split], f"{self._seed} {split}")
        sample = catalogue.sample(split, number)
        if catalogue.mean is None:
            return view(decode(sample), self._data, random), sample.label
        return view_less_mean(decode(sample), self._data.image_size, catalogue.mean), sample.label


def _share(used: int, available: int) -> str:
    return f"{used:,}" + f" of {available:,}" * (used < available)


def _stacked(pairs: list[tuple[Array, int]]) -> Batch:
    images, labels = zip(*pairs, strict=True)
    return Batch(np.stack(images), np.array(labels, np.int64))


def _prefetched(make: Callable[[int], Batch], numbers: range) -> Batches:
    """An error is raised when its batch's turn comes, not before."""
    threads = ThreadPoolExecutor(_AHEAD)
    pending: deque[Future[Batch]] = deque()
    try:
        for number in numbers:
            pending.append(threads.submit(make, number))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


_ROUNDS = 8


def shuffled(position: int, count: int, key: str) -> int:
    """The number at `position` in the permutation of ``range(count)`` that `key` selects.

    A Feistel network permutes the next power of four. A number that lands beyond `count` goes
    through it again.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    number = position
    while True:
        left, right = divmod(number, 1 << half)
        for turn in range(_ROUNDS):
            digest = hashlib.blake2s(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest, "little")) % (1 << half)
        number = left << half | right
        if number < count:
            return number
