"""What a worker measured of the dropout in a model, and how a golden holds it.

An effect has a row for each point: the sketch of its change, and how many elements have changed.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from conformance._core.contract import Arrays
from conformance._port.files.survey import Shape


class Probe(msgspec.Struct):
    """One element of a mask, dropped alone."""

    backwards: bool
    element: int
    """Counted from the mask's end if `backwards`."""
    point: int
    place: int
    """The element of that point which it moves most."""
    extent: Shape
    """Along each axis of that point, at how many indices something moves."""
    effect: Any = None


class Drop(msgspec.Struct):
    """One draw of random numbers that changes a training pass."""

    module: str
    after: str
    """The module that finished last before it."""
    shape: Shape
    rate: float | None
    """None for noise, which is no mask."""
    effect: Any = None
    """Of dropping everything; for noise, of a fixed sample."""
    probes: list[Probe] = []

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class DropsHeader(msgspec.Struct):
    """Without the effects, which lie among a golden's tensors."""

    points: list[str]
    drops: list[Drop]
    unread: dict[str, str]


@dataclass(frozen=True)
class Drops:
    points: list[str]
    """By that side's names."""
    drops: list[Drop]
    idle: Any
    """The points' values, as an effect, with the random modules in eval."""
    kept: Any
    """The same in training, if every mask keeps everything."""
    unread: dict[str, str] = field(default_factory=dict)
    """The modules whose randomness could not be measured, each with the reason."""

    @property
    def header(self) -> DropsHeader:
        replace = msgspec.structs.replace
        drops = [
            replace(drop, effect=None, probes=[replace(x, effect=None) for x in drop.probes])
            for drop in self.drops
        ]
        return DropsHeader(self.points, drops, self.unread)

    @property
    def arrays(self) -> Arrays:
        effects = {name: x.effect for name, x in _with_effects(self.drops).items()}
        return {"idle": self.idle, "kept": self.kept} | effects


def stored_drops(header: DropsHeader, arrays: Arrays) -> Drops:
    drops = msgspec.json.decode(msgspec.json.encode(header.drops), type=list[Drop])
    for name, x in _with_effects(drops).items():
        x.effect = arrays[name]
    return Drops(header.points, drops, arrays["idle"], arrays["kept"], header.unread)


def _with_effects(drops: list[Drop]) -> dict[str, Drop | Probe]:
    found: dict[str, Drop | Probe] = {}
    for index, drop in enumerate(drops):
        found[str(index)] = drop
        found |= {f"{index}.{number}": x for number, x in enumerate(drop.probes)}
    return found
