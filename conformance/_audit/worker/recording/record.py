"""What is kept of one rank's step, for comparing it with another rank's or another command's."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._core.controls import Shard
from conformance._runtime.worker.channel import load_message, save_message
from conformance._spec.precision import DROPPED_BITS

Arrays = dict[str, Array]
"""By parameter, in the model's order."""
WIDE, NARROW = 1021, 127
"""The widths of a sketch. They are primes, so that no axis of a tensor lines up with them."""
_SAMPLE, _FEWEST_DISTINCT = 2**12, 32
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass
class Step:
    number: int
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the parameters that need a gradient."""

    # Sketches.
    start: Arrays = field(default_factory=dict)
    """Its own weights and buffers, before it got any from another run."""
    weights: Arrays = field(default_factory=dict)
    """At the first backward pass."""
    stale: Arrays = field(default_factory=dict)
    """The gradients before the first backward pass."""
    parts: list[Arrays] = field(default_factory=list)
    """What each backward pass added on this rank. Empty if that cannot be seen."""
    earlier: Arrays = field(default_factory=dict)
    """The gradients before the last pass."""
    summed: Arrays = field(default_factory=dict)
    """And after it."""
    ready: Arrays = field(default_factory=dict)
    """Before the framework clips, unscales or applies them."""
    unclipped: Arrays = field(default_factory=dict)
    applied: Arrays = field(default_factory=dict)
    """Only those that an optimizer took."""
    updated: Arrays = field(default_factory=dict)
    """The new weights."""
    buffers: Arrays = field(default_factory=dict)
    """After the update."""

    # Samples, since an update is not linear in its gradient.
    old: Arrays = field(default_factory=dict)
    gradient: Arrays = field(default_factory=dict)
    new: Arrays = field(default_factory=dict)
    settled: Arrays = field(default_factory=dict)
    """The weights when the next step began, if one did."""

    state: dict[str, list[Array]] = field(default_factory=dict)
    """Samples of a known optimizer's state, before the update."""

    # The moments of what modules take and give, by "path:input" and "path:output", in the order
    # of the forward pass. With a trusted command, the paths are that one's.
    values: Arrays = field(default_factory=dict)
    slopes: Arrays = field(default_factory=dict)
    """Of their gradients."""
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By path: its own "name", its "line", its "class" and its "settings"."""
    batch: Arrays = field(default_factory=dict)
    """The moments of the model's arguments that need no gradient."""

    collectives: list[dict[str, Any]] = field(default_factory=list)
    """Each is a `Collective`, with sketches of what was "sent" and "received"."""
    peers: list[int] = field(default_factory=list)
    """The ranks that it sent to or received from, one to one."""
    sharing: dict[str, str] = field(default_factory=dict)
    meshes: dict[str, list[int]] = field(default_factory=dict)
    """The ranks that are declared to hold it."""
    partial: dict[str, list[int]] = field(default_factory=dict)
    """By "table:parameter", the ranks over which a gradient is yet to be summed."""
    held: dict[str, int] = field(default_factory=dict)
    """The elements on this rank. Empty unless it got the weights of a one-process run."""
    guessed: list[str] = field(default_factory=list)
    """The shards whose place was taken from shapes and the order of ranks alone."""
    constant: list[str] = field(default_factory=list)
    """The parameters whose elements are all equal, so that a shard looks like a copy."""
    starts: dict[str, list[int]] = field(default_factory=dict)
    """Where this rank's shard starts. The other elements read as zero."""
    dtypes: dict[str, str] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Of the optimizer, where it is a known one."""
    counts: dict[str, int] = field(default_factory=dict)
    """The updates that a known optimizer has behind it."""
    has_optimizer: bool = False
    precision: str = ""
    """The shortest format that a gradient has been in."""
    aliases: dict[str, str] = field(default_factory=dict)
    """What the trusted command calls each tensor."""
    other_buffers: list[str] = field(default_factory=list)
    """Those that did not start as the trusted command's."""
    clipping: str = ""
    losses: list[float] = field(default_factory=list)
    """Of each pass."""
    loss_is_scaled: bool = False
    unscaling: float = 1.0
    overflows: int = 0
    """Batches that loss scaling threw away."""
    draws: list[int] = field(default_factory=list)
    """A checksum of the generator's state at the start, and after each pass."""
    reseeded: bool = False
    sources: dict[str, str] = field(default_factory=dict)
    """The user's line, by phase."""


def sketch(values: Array, width: int) -> Array:
    """Rows of that width, added up with fixed coefficients. A short tensor stays as it is.

    It is linear and about keeps the norm, so a difference in any one element shows.
    """
    flat = np.reshape(values, -1)
    if flat.size <= width:
        return flat.astype(np.float64)
    rows, rest = divmod(flat.size, width)
    # The legacy generator gives the same numbers in every release of NumPy.
    drawn = np.random.RandomState(0).uniform(-1, 1, rows + 1)
    factors = np.copysign(0.5, drawn) + drawn
    found = np.einsum("r,rc->c", factors[:-1], flat[: rows * width].reshape(rows, width))
    found[:rest] += factors[-1] * flat[rows * width :].astype(np.float64)
    return np.asarray(found)


def sample(values: Array) -> Array:
    """Evenly spread elements: the same ones of any array of that size."""
    size, stride = values.size, max(round(values.size * _GOLDEN), 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    places = np.arange(min(size, _SAMPLE), dtype=np.int64) * stride % max(size, 1)
    return np.asarray(values.flat[places])


def padded(values: Array, shard: Shard | None) -> Array:
    """The whole tensor, with zeros where other ranks hold it."""
    if shard is None or values.shape == shard[0]:
        return values
    whole = np.zeros(shard[0], values.dtype)
    if values.size:
        whole[tuple(slice(i, i + n) for i, n in zip(shard[1], values.shape, strict=True))] = values
    return whole


def apparent_dtype(values: Array) -> str:
    """A result that was computed in 16 bits keeps its trailing zeros in float32."""
    if values.dtype != np.float32:
        return values.dtype.name
    bits = np.unique(sample(values)).view(np.uint32)
    for name in ("bfloat16", "float16") if bits.size >= _FEWEST_DISTINCT else ():
        last = np.uint32(1 << DROPPED_BITS[name])
        # Small whole numbers end in zeros too, but leave the format's last bit unused.
        if not (bits % last).any() and np.mean(bits & last > 0) > 0.2:
            return name
    return "float32"


def save_step(folder: Path, step: Step) -> None:
    save_message(folder / f"step-{step.number}", step)


def step_numbers(folder: Path) -> list[int]:
    return sorted(int(x.name[5:]) for x in folder.glob("step-*") if not x.suffix)


def load_step(folder: Path, number: int) -> Step:
    return Step(**load_message(folder / f"step-{number}"))
