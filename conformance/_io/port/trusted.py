"""What the trusted model gives, live or as its golden stores it."""

from dataclasses import dataclass, field
from typing import Any

from conformance._core.arrays import Array, Arrays
from conformance._worker.port.groups import group


@dataclass(frozen=True)
class TrustedTensor:
    value: Array
    scale: float
    """How far it moves for each unit of relative noise, plus its own size."""
    jumps: Any
    """How far each element leaps if rounding crosses a kink, such as a ReLU's."""


@dataclass(frozen=True)
class TrustedReplay:
    tape: Arrays
    """The groups `value` and `gradient`, by port."""
    moved: Arrays
    """The buffers after a step, on which the eval runs."""
    expected: dict[str, TrustedTensor]
    """By ``<phase>:<port or tensor>``, and the suffix of a mask's part."""
    condensed: bool
    """The values are sketches."""
    cutoffs: dict[str, float] = field(default_factory=dict)
    """For each result that holds a mask, the size at which it is split."""
    undefined: list[str] = field(default_factory=list)
    """The results in which the trusted model has NaN."""
    drowned: list[str] = field(default_factory=list)
    """The results whose sketches show only their masks."""

    @property
    def points(self) -> list[str]:
        return list(group(self.tape, "value"))


@dataclass(frozen=True)
class TrustedTraining:
    names: dict[str, list[str]]
    """The tensors behind "gradients" and "buffers"."""
    trajectory: Arrays
    bounds: dict[str, list[float]]
