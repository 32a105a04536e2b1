"""What passes between an adapter and the audit of a running script.

An adapter's `audit` module has ``follow(auditor) -> Watcher``, which is called once the script has
imported the framework. The watcher reports what the framework does, and never judges.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from conformance._core.contract import Array
from conformance._core.kernel import Kernel, Meaning

Tensors = Sequence[Any]
"""NumPy arrays or `Resident` ones, with None for a tensor that is absent or not to be judged."""
Overwrite = Callable[[int, Array], None]
"""Puts other values into the result with that index. Only a run of the audit's own does that."""


@dataclass(kw_only=True, eq=False)
class Observed:
    """A call that the script made, as a function that can be run again."""

    operator: str
    kind: Literal["operator", "function", "graph"] = "operator"
    """A function has a backward of the user's own. A graph is compiled."""
    inputs: list[Any]
    """As they were before the call. 16-bit floats are held in float32."""
    names: list[str]
    dtype: str
    """The coarsest precision that it computed in, "tf32" included."""
    output_dtype: str = ""
    """That of its forward, if its inputs are coarser but exact, as in a cast from float8."""
    run: Callable[..., Tensors]
    """``run(inputs, gradients=None, wanted=(), noise=0.0, seed=0)``, in float64.

    It returns the outputs or, given their gradients, those of the `wanted` inputs. With `noise`,
    it moves each inner result by up to so many roundings. It raises if it cannot be done.
    """
    run_nearby: Callable[..., Sequence[Any]] | None = None
    """As `run`, from and to the arrays of a `Resident` tensor's `Device`."""
    is_independent: bool = False
    """`run` shares no kernel and no formula with it."""
    meaning: str = ""
    """What `run` computes, if that defines both directions of a custom kernel. In place of `noise`,
    it then takes ``narrow=True``, and computes in float32."""
    slip: str = ""
    """How its forward is known to depart from that."""
    device: str = "cpu"
    axes: Sequence[str] = ()
    """For each input and then each output, a letter or "." for each axis. Cutting all axes of one
    letter alike leaves the same operator, so a large result can be judged in pieces. Where their
    lengths differ, as those of grouped heads do, they are cut in proportion."""
    linear: str = ""
    """The letters along which a weighted sum may be taken before the call or after it alike, in
    every result that has one. Checksums can then stand in for most of its arithmetic."""
    checksums: (
        Callable[[Tensors, Tensors | None, Callable[[Any], Any]], Mapping[int, Any]] | None
    ) = None
    """From `run_nearby`'s inputs and gradients, and a function that takes weighted sums along the
    last axis: those sums of its results, for less work than the results. It needs a `bound`."""
    equation: tuple[str, Mapping[str, Any], Sequence[int | None]] | None = None
    """Its name and options in the operator table, and the inputs that are its arguments there."""
    bound: Callable[[Tensors, Tensors | None, int], Any] | None = None
    """A tolerance for a result, from the inputs and any output gradients, where the table's cannot
    be had as it is. With `run_nearby`, it takes that one's arrays too."""
    probes: Sequence[tuple[Callable[[Tensors], Tensors], str]] = ()
    """Other ways to run a function's forward, each with its dtype, for finite differences."""
    leaves: Mapping[int, Any] = field(default_factory=dict)
    """The framework's tensors that may be parameters: input i at i, and the one that output i
    overwrites at -1 - i."""
    variant: str = ""
    """Its options, if calls on the same shapes may have different formulas for the gradient."""
    running_sum: bool | tuple[str, ...] = False
    """Its kernel adds up its terms one after another, or does for these inputs' gradients."""
    saturates: bool = False
    """It subtracts from 1, as in exp(x) - 1 or dy (1 - y^2). However small its results are, they
    are only as exact as 1, or as dy."""
    approximates: bool = False
    """It is a piecewise fit to a function without a closed form, so precisions differ by more."""
    is_sum: bool = False
    """Its outputs are sums of terms that may cancel, as a weight's change is."""
    coordinates: int = 0
    """It samples its input at rounded coordinates of up to this size, as resizing does."""
    unknown_slopes: Callable[[Tensors], Any] | None = None
    """From the inputs, the elements whose gradient may be anything."""
    departures: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The listed differences that its output shows, each with the error and what is allowed."""
    alone: Callable[[Tensors | None, Sequence[int]], Iterable[Rerun]] = lambda *_: ()
    """Runs it again as the script did, given the output gradients and wanted inputs, if any."""
    circumstance: str = ""
    """The cause of a wrong gradient, if the call is right alone."""
    eager: Tensors = ()
    """A graph's input gradients in an eager run whose calls were judged one by one."""
    site: Any = None
    """The auditor's own."""

    def release(self) -> None:
        """Once its backward has been judged for the last time."""
        self.inputs, self.probes, self.leaves, self.eager = [], (), {}, ()
        self.run, self.alone = lambda *_, **__: (), lambda *_: ()
        self.bound = self.run_nearby = self.checksums = None


@dataclass(frozen=True)
class Rerun:
    """One way of repeating a call by itself, in its own precision and on its own device."""

    cause: str
    """What it means if this is the first way that gives a wrong result."""
    results: Callable[[], Tensors]
    reproducer: Callable[[], dict[str, Any]] | None = None
    """Its `call` and `inputs` for the `prepare` of `module`, and any `code` to put before that."""
    is_about_strides: bool = False
    """It differs from the way before it in having the script's strides."""


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A parameter that an optimizer is about to update."""

    tensor: Any
    dtype: str
    rule: Mapping[str, Any] | None
    """`name` ("sgd" or "adam"), `count` and the reference's settings. None for any other."""
    read: Callable[[], Tensors]
    """The weight, the gradient and the rule's state, as they are at that moment."""
    factor: float = 1.0
    """What the optimizer is to multiply the gradient by, as in unscaling it."""


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A call of one of the framework's loss functions, with its own tensors."""

    kind: Literal["cross_entropy", "nll", "divergence", "logistic", "distance"]
    """They take scores, log-probabilities twice, logits of a sigmoid, and any values."""
    prediction: Any
    target: Any
    axis: int = 1
    """Of the classes."""
    reduction: str = "mean"
    ignored: int = -100
    """The label that does not count."""


class Events(Protocol):
    """What a script does, besides its calls, that the invariants of training are about."""

    def loss(self, loss: Loss) -> None:
        """Before that function computes anything."""

    def cast_reused(self, weight: Any) -> None:
        """A backward pass goes through a cast that was made before this weight last changed."""

    def schedule_stepped(self) -> None: ...

    def fetch(self, fetcher: Any, dataset: Any, run: Callable[[], Any]) -> Any:
        """Around a loader's fetching of a batch, in whichever process that is."""


class Watcher(Protocol):
    version: str
    level: str
    """How finely it sees the framework, in words."""
    module_type: type

    def watch(self, on: bool) -> None:
        """Start or stop reporting calls. Backward passes and updates are always reported."""

    def close(self) -> None: ...

    def submodules(self, module: Any) -> Mapping[str, Any]:
        """Its children. A wrapper, such as for data parallelism, has the empty name for its own."""

    def tensors(self, module: Any) -> Mapping[str, Any]:
        """Its own parameters and buffers."""

    def is_trained(self, tensor: Any) -> bool: ...

    def optimized(self) -> list[Any] | None:
        """The parameters of all optimizers, or None if there is no optimizer."""

    def read(self, tensor: Any) -> Array: ...

    def gradient(self, tensor: Any) -> Any:
        """An array, a `Resident` one, or None."""

    def are_finite(self, tensors: Sequence[Any]) -> bool:
        """Asked in every step that is not audited, so it must be quick. It may err towards no."""


class Auditor(Protocol):
    """The other end. All of it does nothing while `active` is false, but for counting steps."""

    @property
    def ranks(self) -> int: ...

    @property
    def events(self) -> Events: ...

    @property
    def active(self) -> bool: ...

    @property
    def audited_now(self) -> bool:
        """As `active`, but also in a trusted script, whose calls are not judged."""

    @property
    def between_steps(self) -> bool: ...

    def begin_step(self, differentiable: bool) -> None:
        """Before each call between steps. After the last step it ends the process."""

    def shielded(self, around: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call ``around(function, *args, **kwargs)``, where the script called `function`.

        If `around` itself fails, the audit gives up, and the script still gets the outcome of
        exactly one call of `function`. So the first call that `around` makes must be the script's.
        ``function.through(other, *args, **kwargs)`` makes it by another way.
        """

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """`hook`, but if it fails, the audit gives up and the caller gets None."""

    def paused(self) -> AbstractContextManager[None]: ...

    def forward(
        self, call: Observed, outputs: Tensors, overwrite: Overwrite | None = None
    ) -> None: ...

    def backward(
        self,
        call: Observed,
        given: Tensors,
        found: Mapping[int, Any],
        overwrite: Overwrite | None = None,
    ) -> None:
        """From the outputs' gradients, the framework `found` those of these inputs."""

    def backward_pass(
        self, losses: Tensors, scaled: bool, is_whole: bool = True
    ) -> AbstractContextManager[None]:
        """Around a backward pass from these arrays. Under loss scaling, it may overflow.

        One that only adds to a loss, as for a gradient penalty, is not whole, and ends no step.
        """

    def transform_pass(self, is_part: bool) -> AbstractContextManager[None]:
        """Around the backward pass of a functional transform, which stores no gradient.

        It ends the step of a script without an optimizer, unless it `is_part` of a loss.
        """

    def update(
        self,
        operator: str,
        weights: Iterable[Weight],
        clipping: Mapping[str, float] | None = None,
        certain: bool = True,
    ) -> Callable[[], None]:
        """Before an optimizer's step. What it returns is called after it.

        It is not `certain` of the rules if the optimizer only looks like a known one.
        `clipping` is as `how` below, with "exact" if the norm is used without PyTorch's 1e-6.
        """

    def rescaling(
        self, operator: str, tensors: Sequence[Any], how: Mapping[str, float]
    ) -> Callable[[], None]:
        """Before gradients are clipped or unscaled: `how` has "norm", "value" or "factor".

        It is empty if there is nothing to check, and "dtype" names the precision of a norm.
        """

    def end_step(self, optimizer: Any = None, parameters: Sequence[Any] = ()) -> None:
        """After an optimizer's update, of all its `parameters`. A step is a round of optimizers."""

    @property
    def follows_fork(self) -> bool:
        """In a fork: whether it is audited too. A loader's worker is not."""

    def follow_thread(self) -> None:
        """At the start of another thread of the script's, which will report its calls too."""

    @property
    def is_aside(self) -> bool:
        """This is such a thread, and not the one that trains. Its calls are judged later, so the
        arrays that it reports must be copies."""

    def unjudged(self, phase: str, operator: str, why: str, site: Any = None) -> None:
        """An empty `phase` is the present one."""

    def unrepeatable(self, phase: str, operator: str, site: Any = None) -> None:
        """A call that communicates could not be judged from what this rank did."""

    def after_import(self, module: str, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Within it, `action` is called once the script has imported that module."""

    def report(self, phase: str, operator: str, cause: str, site: Any = None) -> None:
        """A fault that has no figure."""

    def site(self) -> Any:
        """Where the script is now: its module and its line."""

    def note(self, text: str) -> None:
        """A notice for the report."""

    def count(self, evidence: str) -> None:
        """One more of something that the report is to give the number of."""

    def reference(self, name: str) -> Callable[..., Any] | None:
        """The function that the user gave as the meaning of this custom function or operator.

        Calling it raises if it cannot be loaded.
        """

    def recognise(self, kernel: Kernel) -> Meaning | None:
        """What a custom kernel computes, if its results show that."""

    def unrecognised(self, name: str, site: Any = None, error: Exception | None = None) -> None:
        """A kernel's forward has no meaning to be held to. `error` is what its reference raised."""

    def follow_functions(self, kit: Any) -> Any:
        """For a framework that cannot report its operators: a `Follower` of that `Kit`."""

    def unchanged(self, *roots: Any) -> AbstractContextManager[None]:
        """Around a second run of user code: Python's state that `roots` lead to is put back."""
