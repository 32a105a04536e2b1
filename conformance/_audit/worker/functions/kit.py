"""What following a framework's functions needs of its adapter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from conformance._core.contract import Array

Form = tuple[str, str, Sequence[int] | None, bool]
"""A tensor's dtype, its device, its strides unless it is contiguous, and if it needs a gradient."""


class Region(Protocol):
    """A compiled function, for one call."""

    operator: str
    compiler: str
    """As a decorator, for a reproducer."""
    site: Any
    training: bool
    buffers: list[Any]
    run: Callable[..., Any]
    eager: Callable[..., Any]

    def prove(self, outputs: list[Any]) -> None:
        """Tell the audit whether these came from compiled code."""


class Kit(Protocol):
    package: str
    tensor_type: type
    parameter_type: type
    module_type: type
    sequences: tuple[type, ...]
    """The framework's own lists of tensors."""
    plain: tuple[type, ...]
    """The types of its arguments that have no state, such as dtypes and devices."""
    signatures: Mapping[str, tuple[str, str]]
    """By operator: its kind in the operator table, and each argument as NAME or THEIRS:OURS."""
    defaults: Mapping[str, Mapping[str, Any]]
    """By kind, the defaults in which frameworks differ."""
    conventions: Mapping[str, tuple[Sequence[str], Sequence[str]]]
    """By kind, the listed conventions that change its equation, and those that widen its bound."""
    listed_as: Mapping[str, str]
    """The names under which differences are listed, for operators that are called otherwise."""
    results: Mapping[str, slice]
    """For operators that also return work space, which of their outputs count."""
    reproducer: str
    """The module that has `prepare`."""

    def functions(self) -> Iterable[tuple[Any, str, str]]:
        """Each one's owner, its attribute there and its full name."""

    def is_eager(self) -> bool: ...

    def read(self, tensor: Any) -> Any:
        """A copy, or None if it is not a dense tensor with values."""

    def form(self, tensor: Any) -> Form: ...

    def make(
        self, array: Array, dtype: str, device: str, strides: Sequence[int] | None, trained: bool
    ) -> Any: ...

    def write(self, tensor: Any, array: Array) -> None: ...

    def shares_memory(self, a: Any, b: Any) -> bool: ...

    def is_trained(self, tensor: Any) -> bool: ...

    def gradients(self, outputs: list[Any], given: list[Any], inputs: list[Any]) -> list[Any]: ...

    def slopes(self, output: Any, given: Any, inputs: list[Any]) -> list[Any]:
        """As `gradients`, but it stores none, and leaves the graph as it is."""

    def widened(self, argument: Any) -> Any:
        """float64 for a floating dtype and the CPU for a device. Anything else as it is."""

    def in_float64(self, operator: str, function: Any) -> Any:
        """What computes in float64 what `function` means in a shorter dtype."""

    def node(self, tensor: Any) -> Any:
        """In the autograd graph. It is the same object for as long as it is held."""

    def inputs_of(self, node: Any) -> list[Any]: ...

    def hook(self, tensor: Any, see: Callable[[Any], None]) -> Callable[[], Any] | None:
        """Returns what removes it, if anything can."""

    def random_state(self) -> tuple[Any, Any]:
        """One to put back, and one to compare."""

    def set_random_state(self, state: Any) -> None: ...

    def draws_once(self, operator: str, args: Any, kwargs: Any) -> bool:
        """The call takes random numbers from a generator whose state cannot be put back."""

    def records(self) -> bool:
        """Whether calls are being recorded for a backward pass."""

    def autocast(self) -> tuple[Any, ...] | None:
        """Its dtype and any other settings, while it is on."""

    def modes(self, records: bool, autocast: Any) -> AbstractContextManager[None]: ...
