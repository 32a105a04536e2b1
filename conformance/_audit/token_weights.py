"""Whether a step's micro-batches and ranks are weighted by their counts of labels."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from conformance._core.accepting import Accepted, describe_suspicion
from conformance._core.text import some

_NAME = "mean_of_means"
_CLOSE = 1e-2
"""A 16-bit loss rounds its weight by less."""


class TokenWeight(NamedTuple):
    step: int
    line: str
    part: int
    """Its backward pass, which no other rank's shares."""
    labels: int
    weight: float
    """Of each of them."""


def mean_of_means(weights: Sequence[TokenWeight], accepted: Accepted) -> Iterator[str]:
    """A notice for each line whose losses count alike, although their labels' counts differ."""
    groups: dict[tuple[int, str], list[TokenWeight]] = {}
    for x in weights:
        groups.setdefault((x.step, x.line), []).append(x)
    told = set()
    for (_, line), own in groups.items():
        counts = [x.labels for x in own]
        # Several losses in one pass are no micro-batches.
        if (
            line in told
            or len({x.part for x in own}) < len(own)
            or max(counts) <= 1.05 * min(counts)
        ):
            continue
        totals = [x.labels * x.weight for x in own]
        if totals[0] and all(math.isclose(x, totals[0], rel_tol=_CLOSE) for x in totals):
            told.add(line)
            text = (
                f"micro-batches or ranks with {some(map(str, counts), 4)} labels count alike, so "
                f"one label weighs up to {max(counts) / min(counts):.3g} times another. Sum their "
                "losses, and divide by the count over all"
            )
            yield describe_suspicion(_NAME, text, line, accepted.covers(_NAME))
