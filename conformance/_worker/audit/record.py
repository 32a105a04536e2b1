"""Samples of one rank's step, for comparing it with another rank's or another command's."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._worker.channel import load_message, save_message

Samples = dict[str, Array]
"""By parameter, in the model's order. A shorter sample is the start of a longer one."""
SHORT, LONG = 2**10, 2**14
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass
class Step:
    number: int
    weights: Samples = field(default_factory=dict)
    stale: Samples = field(default_factory=dict)
    """The gradients before the first backward pass."""
    parts: list[Samples] = field(default_factory=list)
    """What each backward pass added on this rank."""
    summed: Samples = field(default_factory=dict)
    """The gradients after the last pass."""
    ready: Samples = field(default_factory=dict)
    """Before anything clips, unscales or applies them."""
    unclipped: Samples = field(default_factory=dict)
    applied: Samples = field(default_factory=dict)
    updated: Samples = field(default_factory=dict)
    """The new weights."""
    held: Samples = field(default_factory=dict)
    """Of a sharded parameter, which elements this rank has. The others read as zero."""
    sharing: dict[str, str] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """What the trusted command calls each parameter."""
    clipping: str = ""
    losses: list[float] = field(default_factory=list)
    loss_is_scaled: bool = False
    unscaling: float = 1.0
    overflows: int = 0
    """Batches that loss scaling threw away."""
    draws: list[int] = field(default_factory=list)
    """A checksum of the generator's state at the start, and after each pass."""
    batch_statistics: bool = False
    sources: dict[str, str] = field(default_factory=dict)
    """By phase."""


def places(size: int, most: int) -> Array:
    """Evenly spread, and the same under any release of NumPy."""
    stride = max(round(size * _GOLDEN), 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    return np.arange(min(size, most), dtype=np.int64) * stride % max(size, 1)


def sample(
    values: Array, most: int, shard: tuple[tuple[int, ...], tuple[int, ...]] | None = None
) -> Array:
    values = np.atleast_1d(values)
    shape, start = shard or (values.shape, (0,) * values.ndim)
    whole = np.unravel_index(places(math.prod(shape), most), shape)
    local = np.array(whole) - np.array(start)[:, None]
    held = ((local >= 0) & (local < np.array(values.shape)[:, None])).all(axis=0)
    found = np.zeros(held.shape, values.dtype)
    found[held] = values[tuple(local[:, held])]
    return found


def save_steps(folder: Path, ranks: list[Step]) -> None:
    save_message(folder / f"step-{ranks[0].number}", ranks)


def step_numbers(folder: Path) -> list[int]:
    return sorted(int(x.name[5:]) for x in folder.glob("step-*") if not x.suffix)


def load_steps(folder: Path, number: int) -> list[Step]:
    """One for each rank. Empty if that step was not recorded."""
    path = folder / f"step-{number}"
    return [Step(**x) for x in load_message(path)] if path.exists() else []
