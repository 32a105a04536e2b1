"""The seam between the suite and a framework. An adapter translates and never judges.

Tensors cross it as NumPy arrays with torchvision's names and layouts. This module is imported
in the framework's interpreter, so it needs only the standard library.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

Part = Literal["value", "gradient", "velocity"]


class Unavailable(Exception):
    """This build of the framework lacks the mode or the dtype: a skip, with this reason."""


class Refused(Exception):
    """The run would not be the one asked for (no such device, a silent fallback): an error."""


@dataclass(frozen=True)
class Target:
    """One mode of an adapter, known to users as ``<adapter>_<mode>``."""

    mode: str
    static: bool = False
    slow: bool = False
    """Compiling takes minutes, so every built-in recipe but ``smoke`` is marked ``slow``."""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """What a ``conformance.adapters`` entry point names. Loading it imports no framework."""

    name: str
    targets: tuple[Target, ...]
    module: str
    """Has ``environment(mode, device) -> Environment`` and ``build(setup) -> Trainer``."""
    requires: str
    """The framework's import name."""
    install: str
    """What to tell a user who lacks it."""
    operators: tuple[str, ...] = ()
    """Modules that run single operators. Each has ``OPERATORS``, the names that it knows, and
    ``prepare(call)``, which returns a function from named arrays to named arrays. They are copied
    into standalone reproducers, so they import only the framework, NumPy and each other."""
    reproducer: str = ""


@dataclass(frozen=True, kw_only=True)
class Environment:
    """What a target runs on."""

    versions: dict[str, str]
    """Library versions, the framework's under the adapter's name."""
    platform: dict[str, str] = field(default_factory=dict)
    """What else selects kernels, and so a pin: the GPU's name, the framework's switches."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What to build: ResNet-50 v1.5, mean cross entropy, and SGD with momentum and L2 decay."""

    mode: str
    dtype: str
    device: str
    threads: int
    classes: int
    image_size: int
    bn_eps: float
    bn_momentum: float
    """The weight of the new batch in the running statistics."""
    learning_rate: float
    momentum: float
    weight_decay: float


class Batch(NamedTuple):
    """Images [N, 3, H, W] in the setup's dtype, and int64 labels [N]."""

    images: Array
    labels: Array


class Evaluation(NamedTuple):
    """The mean loss, the logits [N, classes], and accuracies from 0 to 1."""

    loss: float
    logits: Array
    top1: float
    top5: float


@dataclass
class Taps:
    """Each layer's output, and the loss's gradient with respect to it, by layer name."""

    outputs: dict[str, Array] = field(default_factory=dict)
    gradients: dict[str, Array] = field(default_factory=dict)


class Trainer(Protocol):
    """A model, its loss and its optimizer, running in one mode."""

    def load(self, values: Mapping[str, Array], velocities: Mapping[str, Array]) -> None:
        """Overwrite the named parameters and buffers, and the named parameters' velocities."""

    def read(self, name: str, part: Part = "value") -> Array:
        """Return a tensor, its last gradient or its velocity. A later step may overwrite it."""

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        """Run forward, backward and the update; return the loss. Fill ``taps`` if given.

        In a static mode a tapped step is a rehearsal in a second graph: it leaves gradients
        and buffers to be read, and changes neither parameters nor velocities.
        """

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        """Run forward on the running statistics, in the target's own mode."""

    def evidence(self) -> str:
        """Say what proves that the work so far ran in this mode, or raise `Refused`."""
