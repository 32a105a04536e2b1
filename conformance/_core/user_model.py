"""What an adapter offers so that users' own models can be checked on it.

The adapter's `module` has ``open_model(factory, setup, seed) -> UserModel``. It seeds the
framework, calls the factory, and raises `TypeError` with the class that it wants if it gets
anything else.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from conformance._core.contract import Array

Tensors = dict[str, Any]
"""The framework's own."""
Pass = Callable[[Callable[..., Any], Tensors], tuple[Any, Tensors]]
"""From the model and named inputs to a scalar, and named results."""


class UserModel(Protocol):
    """Names and layouts of parameters and buffers are those that torch would give them.

    It may also have `unsaved`, `tied`, `recomputes`, `load_gradients`, `update_settings`, `save`
    and `steered`, as the manual's page on adapters describes them.
    """

    modules: Mapping[str, Any]
    """By name; the root's is empty. Each has `training`, `train()` and `eval()`."""

    def settings(self, module: Any) -> dict[str, Any]:
        """Its attributes, under torch's names where it has them."""

    def treatments(self) -> dict[str, str]:
        """For each float tensor: "buffer", "frozen", "trained", or "trained" and how."""

    def read(self, name: str) -> Array: ...

    def load(self, values: Mapping[str, Array]) -> None: ...

    def rewind(self) -> None:
        """Put back the buffers that hold no floats, such as counts of batches."""

    def hook(
        self, name: str, before: Callable[[Any], Any], after: Callable[[Any, Any], Any]
    ) -> Callable[[], object]:
        """`before` maps its arguments; `after` maps those and its result. Returns the remover."""

    def random_state(self) -> bytes: ...

    def is_float(self, value: Any) -> bool:
        """Whether it is a tensor of floats."""

    def array(self, tensor: Any) -> Array: ...

    def cross_entropy(self, logits: Any, labels: Any) -> Any: ...

    def execute(
        self, kind: str, run: Pass, inputs: Mapping[str, Array], tracked: Collection[str] | None
    ) -> tuple[float, dict[str, Array], dict[str, Array]]:
        """The scalar, the results, and the gradients of parameters and of `tracked` inputs.

        None is tracked in eval. A pass is compiled once for each `kind`. Without one it is plain:
        eager, whatever the user has compiled, and without activation checkpointing.
        """

    def evidence(self) -> str: ...


IN_WORKER = "CONFORMANCE_IN_WORKER"
"""An environment variable, which keeps a factory's file from starting a check of its own."""
