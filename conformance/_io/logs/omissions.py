"""Console lines that report a step and leave its loss out, as Megatron's do once it is NaN."""

from collections import defaultdict

import numpy as np

from conformance._core.contract import Array
from conformance._io.logs.names import is_training_loss, loss_rank, role
from conformance._io.logs.parsed import Column, ParsedLog, Rows, equal_groups


class CountedLines:
    """Every line with a step or an epoch. Its value is how often it says NaN or infinity."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Rows]] = defaultdict(list)

    def add(self, per: str, rows: Rows) -> None:
        self._parts[per].append(rows)

    def add_omissions(self, log: ParsedLog, whole_lines: int) -> None:
        """Give a NaN to the main loss of each counter, for each line that leaves it out.

        A line after the `whole_lines` may only be cut off.
        """
        templates = list(log.templates)
        for per, parts in self._parts.items():
            columns = [x for x in log.columns.values() if x.per == per]
            losses = [x for x in columns if log.is_chosen(x.name) or is_training_loss(x.name)]
            if per == "line" or not losses:
                continue
            loss = min(losses, key=lambda x: (not log.is_chosen(x.name), loss_rank(x.name)))
            own = loss.rows()
            lines = Rows.joined(parts)
            having = _among(lines.lines, own.lines)
            if having.all() or not having.any() or np.isnan(_positions(own)).any():
                continue
            # The usual words may be "number of nan iterations".
            lines = lines._replace(values=lines.values - lines.values[having].min())
            lacking = ~having & ((lines.lines <= whole_lines) | (lines.values > 0))
            # A line with a loss of another series is not one of this series.
            others = [x.rows().lines for x in columns]
            apart = [x for x in others if not _among(x, own.lines).any()]
            lines = lines.take(lacking & ~np.isin(lines.lines, np.concatenate([[0], *apart])))
            usual = templates[np.bincount(own.templates).argmax()]
            for group in equal_groups(lines.templates) if len(lines.lines) else ():
                words = templates[lines.templates[group[0]]]
                if words <= usual:
                    loss.parts.append(_omitted(loss, own, lines.take(group), words, usual))


def _omitted(
    loss: Column, own: Rows, lines: Rows, words: frozenset[str], usual: frozenset[str]
) -> Rows:
    """Those of `lines` that should have had a loss. Their `words` are a subset of `usual`."""
    same = all(role(x) == "loss" or x in loss.name.lower().split() for x in usual - words)
    similar = same or len(words) >= max(3, len(usual) / 2)
    after = np.searchsorted(own.lines, lines.lines)
    neighbours = own.take((after - 1).clip(min=0)), own.take(after.clip(max=len(own.lines) - 1))
    # Lines that come between all the losses, or repeat their steps, never had one.
    between = ((after > 0) & (after < len(own.lines))).sum()
    routine = between >= max(2, len(own.lines) - 1) or any(
        (_positions(x) == _positions(lines)).any() for x in neighbours
    )
    # With fewer words, it may be a step that a loss scaler skipped, unless no loss ever follows.
    due = (after > 0 if same else after == len(own.lines)) & (not routine)
    finite = lines.values <= 0
    same_total = np.nan_to_num(lines.totals) == np.nan_to_num(neighbours[0].totals)
    omitted = lines._replace(values=np.nan, blank=finite)
    return omitted.take((due | ~finite) & same_total & similar)


def _positions(rows: Rows) -> Array:
    return np.asarray(np.where(np.isnan(rows.steps), rows.epochs, rows.steps))


def _among(lines: Array, rising: Array) -> Array:
    return np.asarray(rising[np.searchsorted(rising, lines).clip(max=len(rising) - 1)] == lines)
