"""Batches from a user's data set, shuffled anew each epoch and prepared in the background."""

import hashlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from conformance._core.contract import AnyBatch
from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Split
from conformance._io.inputs.feed import Batches
from conformance._io.recipes import Recipe

_AHEAD = 3
"""Batches in the making, each on a thread of its own."""


class Shuffled(ABC):
    """A subclass says what a sample is. `noun` is its word for them, and `kind` for the data."""

    def __init__(self, recipe: Recipe, counts: Mapping[Split, int], kind: str, noun: str) -> None:
        self._data, self._seed, self._counts = recipe.data, recipe.seed, counts
        self._batch, data, shards = recipe.architecture.batch, recipe.data, recipe.parallel.shards
        self._eval_split: Split = "eval" if counts["eval"] else "train"
        self._count = min(counts["train"], data.limit or counts["train"])
        available = counts["eval"] or self._count
        self._eval_count = min(available, data.eval_limit or available)
        self._eval_size = data.eval_batch_size or data.batch_size
        self._used = self._count - self._count % shards
        self.steps_per_epoch = -(-self._used // data.batch_size)
        self.notes = [
            f"{kind}: {_share(self._count, counts['train'])} training {noun}, "
            + f"{_share(self._eval_count, available)} for eval"
            + f" (training {noun}, as there is no validation set)" * (not counts["eval"])
        ]
        if left := self._count % shards:
            self.notes.append(f"each epoch leaves out {left}, so that its batches split evenly")
        if not self._used:
            raise CannotJudge(f"there are fewer {noun} than the {shards} parts of a batch.")

    @abstractmethod
    def _sample(self, split: Split, number: int, random: np.random.RandomState | None) -> Any:
        """Its part of each field of a batch. Without `random` it is for eval."""

    def size(self, step: int) -> int:
        return len(self._positions(step))

    def training(self, start: int, stop: int) -> Batches:
        return _prefetched(self._training_batch, range(start, stop))

    def validation(self) -> Batches:
        return _prefetched(self._eval_batch, range(0, self._eval_count, self._eval_size))

    def held_out(self) -> AnyBatch:
        return self._eval_batch(0)

    def _positions(self, step: int) -> range:
        index, size = step % self.steps_per_epoch, self._data.batch_size
        last = index == self.steps_per_epoch - 1
        return range(index * size, self._used if last else (index + 1) * size)

    def _training_batch(self, step: int) -> AnyBatch:
        epoch, samples = step // self.steps_per_epoch, []
        for position in self._positions(step):
            chosen = shuffled(position, self._count, f"{self._seed} epoch {epoch}")
            random = np.random.RandomState([self._seed, 2, epoch, position])
            samples.append(self._prepare("train", chosen, random))
        return self._stacked(samples)

    def _eval_batch(self, start: int) -> AnyBatch:
        positions = range(start, min(start + self._eval_size, self._eval_count))
        return self._stacked([self._prepare(self._eval_split, x, None) for x in positions])

    def _prepare(self, split: Split, position: int, random: np.random.RandomState | None) -> Any:
        # Through a fixed permutation, so that the first few of a sorted data set are a fair sample.
        number = shuffled(position, self._counts[split], f"{self._seed} {split}")
        return self._sample(split, number, random)

    def _stacked(self, samples: list[Any]) -> AnyBatch:
        return self._batch(*map(np.stack, zip(*samples, strict=True)))


def _share(used: int, available: int) -> str:
    return f"{used:,}" + f" of {available:,}" * (used < available)


def _prefetched(make: Callable[[int], AnyBatch], numbers: range) -> Batches:
    """An error is raised when its batch's turn comes, not before."""
    threads = ThreadPoolExecutor(_AHEAD)
    pending: deque[Future[AnyBatch]] = deque()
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
