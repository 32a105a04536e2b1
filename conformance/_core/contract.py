"""The seam between the suite and a framework. An adapter translates and never judges.

Tensors cross it as NumPy arrays with torchvision's names and layouts. This module is imported
to list targets, so it needs only the standard library.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any

Arrays = dict[str, Array]
Part = Literal["value", "gradient", "velocity", "mean", "square"]
"""SGD keeps a velocity. Adam keeps running averages of the gradient and of its square."""


class Unavailable(Exception):
    """This build of the framework lacks the mode, dtype or setting: a skip, with this reason."""


class Refused(Exception):
    """The run would not be the one asked for (no such device, a silent fallback): an error."""


@dataclass(frozen=True)
class Target:
    """One mode of an adapter, known to users as ``<adapter>_<mode>``."""

    mode: str
    static: bool = False
    slow: bool = False
    """Compiling takes minutes, so the recipes ``standard`` and ``classic`` are marked ``slow``."""
    agrees_with: str = ""
    """The mode that a static one is compared with. By default, the adapter's first eager one."""
    known_defect: str = ""
    """Why it fails. It then runs only when it, or its adapter, is asked for by name."""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """What a ``conformance.adapters`` entry point names. Loading it imports no framework."""

    name: str
    targets: tuple[Target, ...]
    module: str
    """Has ``environment(mode, device) -> Environment`` and ``build(setup) -> Trainer``.

    For timing it may have ``synchronise(device)``, which waits for all queued work;
    ``peak_memory(device)``, the device's largest use in bytes since it was last asked; and
    ``profile(device)``, a context manager whose list holds the framework's events on exit. Each is
    (name, start or None, duration, lane), in `time.time_ns`. A device's lanes start with "device".
    If the profiler cannot start, `profile` raises `Unavailable`, and the step runs without it.

    To take users' models it has ``open_model``: see `UserModel`.
    """
    requires: str
    """The framework's import name."""
    install: str
    """What to tell a user who lacks it."""
    operators: tuple[str, ...] = ()
    """Modules that run single operators. Each has ``OPERATORS``, the names that it knows, and
    ``prepare(call)``, which returns a function from named arrays to named arrays. They are copied
    into standalone reproducers, so they import only the framework, NumPy and each other.

    To be timed, a module also has ``stage(call)``. That returns a function which puts the arrays
    on the device and returns ``(execute, fetch)``: ``fetch(execute())`` is what `prepare` gives.
    For a slow compiler, ``prepare_together(calls)`` is `prepare` for lists, with one graph.
    """
    divergences: str = ""
    """The path of its own divergence list, a TOML file."""
    options: tuple[str, ...] = ()
    """What users may set with ``--option <adapter>.<name>=VALUE``."""
    axes: tuple[str, ...] = ()
    """Which of "ranks", "accumulation", "channels_last", "tf32", "bfloat16" and "float16" its
    trainers know of. A run that needs any other is a skip. And "strides", if its operators
    follow a call's."""
    models: tuple[str, ...] = ("resnet50",)
    """The built-in models that `build` makes. A recipe for any other is a skip."""
    audit: str = ""
    """The module that follows a user's running script: see `Auditor`."""
    bisector: str = ""
    """The module that ``bisect --compiler`` runs as a script, in the framework's interpreter."""


@dataclass(frozen=True, kw_only=True)
class Environment:
    """What a target runs on."""

    versions: dict[str, str]
    """Library versions, the framework's under the adapter's name."""
    platform: dict[str, str] = field(default_factory=dict)
    """What else selects kernels, and so a pin: the GPU's name, the framework's switches."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What to build: a model, mean cross entropy, and an optimizer as torch defines it.

    Every float is exact in float32. An adapter raises `Unavailable` for a setting that its
    framework lacks or would ignore.
    """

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
    """On all but `no_decay`: added to the clipped gradient, or decoupled for "adamw"."""
    optimizer: str = "sgd"
    """Or "adam" or "adamw", which take `beta1`, `beta2` and `eps` in place of momentum."""
    dampening: float = 0.0
    nesterov: bool = False
    beta1: float = 0.8999999761581421
    beta2: float = 0.9990000128746033
    eps: float = 9.99999993922529e-09
    implementation: str = "default"
    """The framework's own choice of kernels, or "plain", "multi_tensor" or "fused"."""
    clip_norm: float | None = None
    """The limit on the joint L2 norm of all gradients."""
    clip_value: float | None = None
    """The limit on the size of each element of a gradient. At most one limit is set."""
    schedule: tuple[float, ...] = ()
    """Each step's learning rate, or nothing if it is always `learning_rate`."""
    options: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Those of the adapter's options that were given. A path that exists is absolute."""
    graph_folder: str = ""
    """If set, a static mode writes each graph there as it compiles it, under any file names."""
    precision: str = ""
    """With dtype float32: "tf32"; or autocast to "bfloat16" or "float16" with the framework's
    dynamic loss scaling. An autocasting trainer also has ``loss_scale() -> float``, the scale of
    its next step. Its taps and gradients are unscaled float32. A step that overflows, tapped or
    not, lowers the scale and makes no update."""
    channels_last: bool = False
    """For the framework's own tensors. Those that cross the seam keep their layouts."""
    ranks: int = 1
    """Each is a process with the framework's usual rank variables, and gets the same calls and
    the whole batch. It trains on ``batch.split(ranks)[rank]``, returns that shard's loss and
    taps, and averages its gradients with the others'. Evaluation takes the whole batch."""
    accumulation: int = 1
    """A step splits its shard into so many micro-batches, and minimises the mean of their losses.
    Their taps are joined along the first axis."""
    repeatable: bool = True
    """On a device, only deterministic kernels. If not, those that the framework picks by itself."""
    model: str = "resnet50"
    """One of the adapter's `models`. `model_layers` gives its layers."""
    config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """A language model's sizes, by their keys in a recipe. `classes` is its vocabulary's."""
    sequence_length: int = 0
    """A language model's. It trains on `TokenBatch`es, and has no `image_size`."""
    no_decay: tuple[str, ...] = ()
    """A language model's parameters that get no weight decay."""

    def rate(self, count: int) -> float:
        """The learning rate after `count` updates. A schedule's last rate holds from then on."""
        rates = self.schedule or (self.learning_rate,)
        return rates[min(count, len(rates) - 1)]


class Batch(NamedTuple):
    """Images [N, 3, H, W] in the setup's dtype, and int64 labels [N]. N may differ each time."""

    images: Array
    labels: Array

    def split(self, count: int) -> list[Batch]:
        """Into consecutive parts of one size."""
        return [Batch(*part) for part in _parts(self, count)]

    @property
    def counted(self) -> int:
        """What the loss is the mean over."""
        return len(self.labels)


IGNORED = -100


class TokenBatch(NamedTuple):
    """Each is int64 [N, T]. The mask is 0 at padding; the first token of a row is never padding.

    The logits at t predict the label at t + 1, unless that is -100. The loss is the mean over all
    such labels of the whole batch, so a shard's is its sum times shards / `counted`.
    """

    input_ids: Array
    attention_mask: Array
    labels: Array

    def split(self, count: int) -> list[TokenBatch]:
        return [TokenBatch(*part) for part in _parts(self, count)]

    @property
    def counted(self) -> int:
        return int((self.labels[:, 1:] != IGNORED).sum())


AnyBatch = Batch | TokenBatch


def _parts(batch: AnyBatch, count: int) -> list[list[Array]]:
    size = len(batch.labels) // count
    return [[x[part * size : (part + 1) * size] for x in batch] for part in range(count)]


class Evaluation(NamedTuple):
    """The mean loss, the logits [N, classes] or [N, T, classes], and accuracies from 0 to 1."""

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
    """A model, its loss and its optimizer, running in one mode.

    Its batches are `Batch`es, or for a language model `TokenBatch`es.
    """

    def load(self, values: Mapping[str, Array], velocities: Mapping[str, Array]) -> None:
        """Overwrite the named parameters and buffers, and the named parameters' velocities."""

    def read(self, name: str, part: Part = "value") -> Array:
        """Return a tensor, its last gradient before clipping, or the optimizer's state for it.

        State is zero before the first step, and has no bias correction. Only the parts that the
        setup's optimizer keeps are asked for. A later step may overwrite the array.
        """

    def train_step(self, batch: Any, taps: Taps | None = None) -> float:
        """Run forward, backward and the update; return the loss. Fill ``taps`` if given.

        In a static mode a tapped step is a rehearsal in a second graph: it leaves gradients
        and buffers to be read, and changes neither parameters nor the optimizer's state. It
        does not count as a step for the schedule or for Adam.
        """

    def evaluate(self, batch: Any, taps: Taps | None = None) -> Evaluation:
        """Run forward on the running statistics, in the target's own mode."""

    def evidence(self) -> str:
        """Say what proves that the work so far ran in this mode, or raise `Refused`."""


class Resumable(Trainer, Protocol):
    """A trainer that can go on from a checkpoint. Any other one only starts afresh.

    One that scales its loss may have ``read_scaler()``, which returns the scale and the updates
    since it last changed, or None; and ``load_scaler(scale, steps)``, which follows `resume`.
    Without them, a resumed run starts from the first scale again.
    """

    def resume(self, count: int, state: Mapping[Part, Mapping[str, Array]]) -> None:
        """Before the first step: go on as if `count` updates had left the optimizer in `state`.

        `count` is at least 1. `state` has what `read` gave for each part and parameter, and is
        empty for SGD without momentum.
        """


IMAGES = "images"

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layer:
    """One layer, with torchvision's names and layouts. Its name is also its tap's."""

    name: str
    kind: str
    """ResNet-50 has "conv", "batch_norm", "relu", "add", "max_pool", "average_pool" and "linear".
    The average pool is global and gives [N, C, 1, 1]. A linear layer flattens its input."""
    inputs: tuple[str, ...]
    """Earlier layers, fields of the batch, or "position_ids": 0 to T - 1 in each row."""
    parameters: Shapes = field(default_factory=dict)
    """The weight, then any bias. A tied head names the embedding's weight."""
    buffers: Shapes = field(default_factory=dict)
    """The running mean, then the running variance."""
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    """Any others, by their names in the operator search."""


def owner(name: str) -> str:
    """The layer that a parameter or a buffer belongs to. Any other name stays as it is."""
    layer, _, last = name.rpartition(".")
    return layer if last in ("weight", "bias", "running_mean", "running_var") else name
