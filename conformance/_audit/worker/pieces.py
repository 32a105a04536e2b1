"""Cutting a large call into pieces that can each be judged alone."""

import itertools
import math
from collections.abc import Iterator, Sequence

from conformance._audit.worker.problem import Cut, Problem
from conformance._core.audit import Observed, Tensors

PIECE = 2**18
"""The elements of a piece that fits the cache. A call with no larger tensor is not cut."""
_OPERAND, _HUGE = 8, 64
"""In pieces: above these, a tensor is cut even if that repeats work, and however thin that is."""
_SHORTEST, _SHORTEST_ROW = 128, 16
"""Of an axis whose pieces each need another operand whole; of the last axis, for cache lines."""
_SAMPLE = 2**12
_Axes = list[list[tuple[str, int]]]
"""The letter and the size of each axis of each tensor."""


def problems(
    observed: Observed, outputs: Tensors, targets: Sequence[int], backward: bool, piece: int = PIECE
) -> Iterator[Problem]:
    """Together they have every element. In a `backward`, `outputs` are those's gradients."""
    for group, axes, sizes in _groups(observed, outputs, targets, backward, piece):
        lengths = _piece(axes, sizes, piece)
        for starts in itertools.product(*(range(0, sizes[k], n) for k, n in lengths.items())):
            cuts = {k: Cut(i, lengths[k], sizes[k]) for k, i in zip(lengths, starts, strict=True)}
            yield _problem(observed, outputs, group, backward, cuts)


def samples(
    observed: Observed, outputs: Tensors, targets: Sequence[int], backward: bool
) -> Iterator[Problem]:
    """A small piece from the middle of each result, if the call can be cut."""
    for group, axes, sizes in _groups(observed, outputs, targets, backward, _SAMPLE):
        lengths = dict(sizes)
        while options := _cuttable(axes, sizes, lengths, _SAMPLE, 4):
            length, letter = max(options)
            lengths[letter] = length // 2
        cuts = {k: Cut((sizes[k] - n) // 2, n, sizes[k]) for k, n in lengths.items()}
        yield _problem(observed, outputs, group, backward, cuts)


def _problem(
    observed: Observed, outputs: Tensors, targets: list[int], backward: bool, cuts: dict[str, Cut]
) -> Problem:
    shapes = {i: (observed.inputs if backward else outputs)[i].shape for i in targets}
    return Problem(observed, targets, outputs if backward else None, cuts, shapes)


def _groups(
    observed: Observed, outputs: Tensors, targets: Sequence[int], backward: bool, piece: int
) -> Iterator[tuple[list[int], _Axes, dict[str, int]]]:
    """The results that can be cut alike, with the sizes of the letters that they have."""
    tensors = [*observed.inputs, *outputs]
    if len(observed.axes) != len(tensors) or all(x is None or x.size <= piece for x in tensors):
        yield list(targets), [], {}
        return
    by_letters: dict[str, list[int]] = {}
    for i in targets:
        letters = observed.axes[i if backward else len(observed.inputs) + i]
        by_letters.setdefault(letters.replace(".", ""), []).append(i)
    pairs = zip(observed.axes, tensors, strict=True)
    axes = [list(zip(letters, x.shape, strict=True)) for letters, x in pairs if x is not None]
    for letters, group in by_letters.items():
        yield group, axes, {k: min(n for x in axes for own, n in x if own == k) for k in letters}


def _total(tensor: list[tuple[str, int]], sizes: dict[str, int], lengths: dict[str, int]) -> int:
    return math.prod(n * lengths[k] // sizes[k] if k in sizes else n for k, n in tensor)


def _cuttable(
    axes: _Axes, sizes: dict[str, int], lengths: dict[str, int], most: int, shortest: int
) -> list[tuple[int, str]]:
    """The lengths from `shortest` on, with their letters, of tensors with over `most` elements."""
    letters = (k for x in axes if _total(x, sizes, lengths) > most for k, _ in x)
    return [(lengths[k], k) for k in letters if lengths.get(k, 0) >= shortest]


def _piece(axes: _Axes, sizes: dict[str, int], piece: int) -> dict[str, int]:
    """A piece's length along each axis that is cut.

    An axis that all large tensors share is cut first, since that repeats no work.
    """
    lengths = dict(sizes)
    large = [x for x in axes if _total(x, sizes, lengths) > piece]
    for letter in (k for k in sizes if all(k in dict(x) for x in large)):
        least = _SHORTEST_ROW if any(x[-1][0] == letter for x in large) else 1
        while (
            any(_total(x, sizes, lengths) > piece for x in large) and lengths[letter] >= 2 * least
        ):
            lengths[letter] = -(-lengths[letter] // 2)
    while options := [
        *_cuttable(large, sizes, lengths, _OPERAND * piece, 2 * _SHORTEST),
        *_cuttable(large, sizes, lengths, _HUGE * piece, 4),
    ]:
        length, letter = max(options)
        lengths[letter] = -(-length // 2)
    return {k: n for k, n in lengths.items() if n < sizes[k]}
