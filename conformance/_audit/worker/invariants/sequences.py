"""Where a loss's labels lie among a batch of tokens, and what each of them must not read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Array

_SURE, _FEWEST = 0.9, 6
"""The share of labels that must be the next token, and how many different ones there must be."""


@dataclass(frozen=True)
class Layout:
    tokens: Array
    """[sample, position]"""
    is_time_first: bool
    places: Array
    """For each of those, the index of its label among all, or -1."""
    predicts_next: bool

    def turned(self, values: Array) -> Array:
        """From the model's order of the first two axes."""
        return values.swapaxes(0, 1) if self.is_time_first else values


def find_layout(given: Array, labels: Array, counts: Array) -> Layout | None:
    """For tokens as an embedding was `given` them, and flat labels, of which some count."""
    plain = None
    for is_time_first in (False, True):
        tokens = given.T if is_time_first else given
        samples, length = tokens.shape
        for size, by_time in (
            (n, x) for n in (length, length - 1) for x in (is_time_first, not is_time_first)
        ):
            if length < 3 or samples * size != labels.size:
                continue
            order = np.arange(labels.size).reshape((size, samples) if by_time else (samples, size))
            places = np.pad(
                order.T if by_time else order, [(0, 0), (0, length - size)], constant_values=-1
            )
            places = np.where((places >= 0) & counts[places], places, -1)
            is_known = places[:, :-1] >= 0
            wanted, following = labels[places[:, :-1]][is_known], tokens[:, 1:][is_known]
            is_varied = len(np.unique(wanted)) >= _FEWEST
            if is_varied and np.mean(wanted == following) >= _SURE:
                return Layout(tokens, is_time_first, places, True)
            if size == length and not is_time_first and not by_time:
                plain = Layout(tokens, False, places, False)
    return plain


def padding_of(arguments: Mapping[str, Array], layout: Layout) -> Any:
    """True where a mask that a module was given says that there is no token."""
    for name, mask in arguments.items():
        is_padding, is_attention = "padding_mask" in name, name.endswith("attention_mask")
        if (
            (is_padding or is_attention)
            and mask.shape == layout.tokens.shape
            and mask.dtype.kind != "f"
        ):
            return mask != 0 if is_padding else mask == 0
    return np.zeros(layout.tokens.shape, bool)


def documents_of(arguments: Mapping[str, Array], layout: Layout) -> Any:
    """Each token's, by the resets of the positions that a module was given."""
    positions = arguments.get("position_ids")
    if positions is None or positions.shape not in (
        layout.tokens.shape,
        (1, layout.tokens.shape[1]),
    ):
        return np.zeros(layout.tokens.shape, int)
    resets = (positions == 0) & (np.roll(positions, 1, 1) > 0)
    resets[:, 0] = False
    return np.broadcast_to(resets.cumsum(1), layout.tokens.shape)
