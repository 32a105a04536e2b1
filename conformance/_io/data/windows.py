"""The tokens that a tokenizer gives for a whole text, from windows of bounded size.

A tokenizer needs a hundred times its text's memory, and treats a text's two ends specially: it adds
tokens and spaces there, and a word may be cut. So windows overlap, and one takes over from another
only within a stretch, far from the ends of both, for which both give the same tokens.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge

WINDOW = 2**16
"""In characters, as are all the sizes here."""
LARGEST_WINDOW = 2**21
"""A window that no other can take over from doubles, up to this."""
MARGIN = 2**10
"""The length of the compared stretch, and its distance from the end of either window.

Far more than a token's length, and little enough that the overlap is a twentieth of the work."""
_SHIFTS = 16
"""How many starts are tried: in a run such as ``====``, only some are in step with the tokens."""
_SPACE = re.compile(r"\s")


@dataclass(frozen=True)
class _Window:
    start: int
    stop: int
    ids: Array
    spans: Array
    """Each token's start and end in the whole text. A token that the tokenizer adds has none of
    the text, and lies at the window's start."""
    words: list[int | None]
    """Each token's word: the part of the text that the model splits on its own."""

    def starting_in(self, first: int, stop: int) -> Array:
        """The indices of the tokens that start in this range of the text."""
        return np.flatnonzero((first <= self.spans[:, 0]) & (self.spans[:, 0] < stop))

    def starts_word(self, index: int) -> bool:
        return self.words[index] != self.words[index - 1]

    def describe(self, indices: Array) -> list[tuple[int, list[int], bool]]:
        """Words count too: digits grouped out of step may give the same ids for a while."""
        return [(self.ids[x], self.spans[x].tolist(), self.starts_word(x)) for x in indices]


def encode_in_windows(tokenizer: Any, text: str) -> Iterator[tuple[Array, Array]]:
    """The ids of the text in parts, each with the offsets at which its tokens end."""
    window, first, size = _encode(tokenizer, text, 0, WINDOW), 0, WINDOW
    while window.stop < len(text):
        # BPE joins neighbours, so a token that both windows have separates its two sides. Other
        # models choose a word's tokens together, so a word is cut only as a last resort.
        inside_words = type(tokenizer.model).__name__ == "BPE" or size >= LARGEST_WINDOW
        if handover := _find_handover(tokenizer, text, window, inside_words):
            stop, following, following_first = handover
            yield window.ids[first:stop], window.spans[first:stop, 1]
            window, first, size = following, following_first, WINDOW
        elif size < LARGEST_WINDOW:
            size *= 2
            window = _encode(tokenizer, text, window.start, size)
        else:
            raise CannotJudge(
                f"the text has {LARGEST_WINDOW:,} characters in a row that cannot be tokenized in "
                f"parts, ending in {text[window.stop - 20 : window.stop]!r}. Shorten that run."
            )
    yield window.ids[first:], window.spans[first:, 1]


def _encode(tokenizer: Any, text: str, start: int, size: int) -> _Window:
    stop = min(start + size, len(text))
    # A vocabulary of whole words may have no token for half of one.
    if space := _SPACE.search(text, stop, stop + MARGIN):
        stop = space.start()
    try:
        encoding = tokenizer.encode(text[start:stop])
    # The library has no class of its own for this.
    except Exception as error:
        raise CannotJudge(
            f"the tokenizer cannot encode the text ({error}). Name another with --tokenizer."
        ) from None
    spans = start + np.array(encoding.offsets, np.int64).reshape(-1, 2)
    return _Window(start, stop, np.array(encoding.ids, np.int32), spans, encoding.word_ids)


def _find_handover(
    tokenizer: Any, text: str, window: _Window, inside_words: bool
) -> tuple[int, _Window, int] | None:
    """A token's index in `window`, a later window that has that token too, and its index there."""
    stretch = window.stop - 2 * MARGIN, window.stop - MARGIN
    ours = window.starting_in(*stretch)
    cuts = [i for i, index in enumerate(ours) if inside_words or window.starts_word(index)]
    # How a run of white space is split depends on what follows it, however far off.
    if not cuts or text[stretch[1] : window.stop].isspace():
        return None
    start = int(window.spans[window.starting_in(stretch[0] - MARGIN, stretch[1])[0], 0])
    for shift in range(_SHIFTS):
        following = _encode(tokenizer, text, start - shift, WINDOW)
        theirs = following.starting_in(*stretch)
        if following.describe(theirs) == window.describe(ours):
            return int(ours[cuts[0]]), following, int(theirs[cuts[0]])
    return None
