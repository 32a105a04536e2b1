"""Which layer, call and tensor of the port stands for which of the trusted model."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from conformance._judge.pairing import Forms, pair_forms
from conformance._port.checks.fusion import Fusion
from conformance._port.checks.ties import Mismatch
from conformance._port.files.survey import LayerCall, Survey, squeezed

How = Literal["map", "name", "order"]
Layers = dict[str, tuple[str, How]]


@dataclass(frozen=True)
class CallPair:
    mine: LayerCall
    theirs: LayerCall
    how: How


@dataclass
class Pairing:
    mine: Survey
    theirs: Survey
    calls: list[CallPair] = field(default_factory=list)
    """In the port's order."""
    tensors: dict[str, str] = field(default_factory=dict)
    """Theirs, by mine."""
    clashes: dict[str, str] = field(default_factory=dict)
    """The same for those that have one name and different shapes."""
    copies: dict[str, str] = field(default_factory=dict)
    """The same for those that are only given another's value."""
    fusions: list[Fusion] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    outputs: dict[int, int] = field(default_factory=dict)

    @property
    def loss_apart(self) -> bool:
        """Whether both models can be cut between their outputs and their losses."""
        return {self.mine.loss, self.theirs.loss} <= {"given", "default"}

    def is_random(self, pair: CallPair) -> bool:
        """Whether that layer draws random numbers in either model."""
        return pair.mine.layer in self.mine.random or pair.theirs.layer in self.theirs.random

    def add(self, fusion: Fusion) -> None:
        self.fusions.append(fusion)
        self.tensors |= fusion.views
        taken = self.taken(self.mine)
        self.clashes = {k: x for k, x in self.clashes.items() if k not in taken}

    def taken(self, side: Survey) -> set[str]:
        """Its tensors that have a pair."""
        if side is not self.mine:
            return {*self.tensors.values(), *(name for x in self.mismatches for name in x.theirs)}
        layouts = (layout for x in self.fusions for layout in x.options[0].layouts)
        fused = (name for x in layouts for name in x.own)
        return {*self.tensors, *fused, *(name for x in self.mismatches for name in x.mine)}

    def unpaired(self, side: Survey) -> tuple[list[str], list[str]]:
        """Its layers, and its tensors."""
        own = side is self.mine
        layers = {(x.mine if own else x.theirs).layer for x in self.calls}
        tensors = self.taken(side)
        return [x for x in side.layers if x not in layers], [
            x for x in side.tensors if x not in tensors
        ]


def kind(survey: Survey, layer: str) -> str:
    """BatchNorm2d, BatchNorm2D and batch_norm are one kind."""
    return re.sub(r"_|\dd$", "", survey.modules[layer].kind.lower())


def pair_tensors_of(pairing: Pairing, mine: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    """Each side has full names by short ones."""

    def forms(side: Survey, own: Mapping[str, str], other: Mapping[str, str]) -> Forms:
        """Without a name in common, two tensors must also be used alike."""
        found: dict[str, Hashable] = {}
        for short, name in own.items():
            x = side.tensors[name]
            use = () if short in other else (x.treatment == "buffer", x.used)
            found[short] = squeezed(x.shape), use
        return found

    taken = pairing.taken(pairing.mine), pairing.taken(pairing.theirs)
    mine = {short: name for short, name in mine.items() if name not in taken[0]}
    theirs = {short: name for short, name in theirs.items() if name not in taken[1]}
    pairs = pair_forms(forms(pairing.mine, mine, theirs), forms(pairing.theirs, theirs, mine))
    pairing.tensors |= {mine[k]: theirs[x] for k, x in (pairs.by_name | pairs.by_order).items()}
    pairing.clashes |= {mine[k]: theirs[x] for k, x in pairs.clashes.items()}
