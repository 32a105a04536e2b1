"""What trying a kernel needs of a framework."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol, cast

from conformance._audit.process import audit_modules
from conformance._audit.worker.functions.invocation import mapped, wide_form
from conformance._audit.worker.functions.kit import Form, Kit
from conformance._audit.worker.functions.patches import Patches
from conformance._core.contract import Array
from conformance._core.errors import CannotJudge

_CASTS = ("float", "half", "bfloat16")


class KernelKit(Protocol):
    """An adapter's `audit` module has ``kit()``, which gives this, or a `Kit` of functions."""

    tensor_type: type

    def read(self, tensor: Any) -> Any: ...

    def form(self, tensor: Any) -> Form: ...

    def make(
        self, array: Array, dtype: str, device: str, strides: Sequence[int] | None, trained: bool
    ) -> Any: ...

    def is_trained(self, tensor: Any) -> bool: ...

    def gradients(self, outputs: list[Any], given: list[Any], inputs: list[Any]) -> list[Any]: ...

    def modes(self, records: bool, autocast: Any) -> AbstractContextManager[None]: ...

    def widening(self) -> AbstractContextManager[Any]:
        """Inside it, each cast to a float gives float64."""

    def guarding(self) -> AbstractContextManager[list[Any]]:
        """New tensors get a margin, and NaN where they are uninitialised. On leaving, the list has
        the shapes of those whose margin was written to."""

    def inner_precisions(self) -> AbstractContextManager[set[str]]:
        """The set gains those that kernels are known to compute in, besides their tensors'."""


class _OfFunctions:
    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._patches = Patches(lambda around, *args, **kwargs: around(*args, **kwargs))
        for owner, name, _ in kit.functions():
            self._patches.add(owner, name, partial(self._widened, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kit, name)

    def _widened(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = mapped((args, kwargs), self._argument)
        return args[0] if name in _CASTS and self._is_wide(args[0]) else function(*args, **kwargs)

    def _is_wide(self, tensor: Any) -> bool:
        return self._kit.form(tensor)[0] == "float64"

    def _argument(self, x: Any) -> Any:
        """A tensor that the reference keeps is taken as a constant."""
        if not isinstance(x, self._kit.tensor_type):
            return self._kit.widened(x)
        self._patches.on = False
        try:
            form = self._kit.form(x)
            if wide_form(form)[0] == form[0]:
                return x
            return self._kit.make(self._kit.read(x), *wide_form(form)[:3], False)
        finally:
            self._patches.on = True

    @contextmanager
    def widening(self) -> Iterator[None]:
        self._patches.switch(True)
        try:
            yield
        finally:
            self._patches.switch(False)

    def guarding(self) -> AbstractContextManager[list[Any]]:
        return nullcontext([])

    def inner_precisions(self) -> AbstractContextManager[set[str]]:
        return nullcontext(set())


def kit_for(examples: Sequence[Any]) -> KernelKit:
    """Of the framework whose tensors are among them."""
    for framework, module in audit_modules().items():
        kind = getattr(sys.modules.get(framework), "Tensor", ())
        if any(isinstance(x, kind) for x in examples):
            kit = importlib.import_module(module).kit()
            return cast(KernelKit, kit if hasattr(kit, "widening") else _OfFunctions(kit))
    raise CannotJudge(
        "assert_kernel needs an example of the kernel's arguments, with at least one tensor of "
        f"{', '.join(audit_modules())}: assert_kernel(kernel, reference, x, weight, 1e-6)."
    )
