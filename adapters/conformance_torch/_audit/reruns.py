"""The ways in which a wrong call is repeated by itself, from the plainest to the script's own."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from conformance import Observed, Rerun
from conformance_torch._audit import alone, internals
from conformance_torch._audit.alone import Table
from conformance_torch._audit.operators import Slot
from conformance_torch._audit.tensors import is_dense, same_draws, unseen

RECOMPUTED = "the checkpointed region recomputes something other than its forward did"
_REDRAWS = "its backward draws random numbers anew, and so has another mask than its forward had"


def saving_hooks() -> str:
    """What a wrong gradient of a call that is made now would be owed to, if it is right alone."""
    hooks = internals.saved_tensor_hooks()
    if hooks and "checkpoint" in getattr(hooks[0], "__qualname__", "").lower():
        return RECOMPUTED
    return "the hooks on saved tensors give back something else" if hooks else ""


class Memory:
    """Reads what a tensor's memory holds later, without keeping it alive."""

    def __init__(self, tensor: Any) -> None:
        self._storage = StorageWeakRef(tensor.untyped_storage())
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._kind = {"dtype": tensor.dtype, "device": tensor.device}

    def now(self) -> Any:
        storage = internals.storage_at(self._storage.cdata)
        if storage is None or not storage.nbytes():
            return None
        return alone.array(torch.empty(0, **self._kind).set_(storage, *self._view), copy=True)


@dataclass
class Reruns:
    observed: Observed
    function: Callable[..., Any]
    call: Table
    """With `Slot` for each tensor."""
    state: Any = None
    code: Callable[[], str | None] = lambda: ""
    """What defines the function in a reproducer, or None if nothing can."""
    memories: dict[int, Memory] = field(default_factory=dict)
    gradients: list[Table | None] = field(default_factory=list)
    """The layouts of the outputs' gradients, once backward has run."""
    redraws: bool = False
    """Its backward took random numbers."""
    keeps_strides: bool = False
    """It is a user's kernel, which may not take any others."""
    communicates: bool = False
    """Its forward or its backward does, and the other ranks would not join a second run."""

    def remember(self, tensors: Sequence[Any]) -> None:
        plain = (i for i, x in enumerate(tensors) if is_dense(x))
        self.memories = {i: Memory(tensors[i]) for i in plain if i not in self.call["written"]}
        self.observed.circumstance = saving_hooks()

    def __call__(self, given: Any, wanted: Sequence[int]) -> Iterator[Rerun]:
        if self.communicates:
            return
        inputs, names = self.observed.inputs, self.observed.names
        arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
        arrays |= {f"dy{i}": np.asarray(x) for i, x in enumerate(given or ()) if x is not None}
        arrays |= {} if self.state is None else {"random": self.state.numpy()}
        call: dict[str, Any] = dict(self.call)
        call |= {"operator": "call", "wanted": list(wanted), "gradients": self.gradients}
        call |= {"named": {k: _encoded(x) for k, x in call["named"].items()}, "strided": True}
        call |= {"arguments": _encoded(call["arguments"])}
        plainest = call | {"strided": self.keeps_strides}
        yield self._rerun(_REDRAWS if self.redraws else "", plainest, arrays)
        cause = "it is right on contiguous copies, and wrong for the strides that it was given"
        yield replace(self._rerun(cause, call, arrays), is_about_strides=True)
        with unseen():
            later = {i: x.now() for i, x in self.memories.items()} if wanted else {}
        for i, values in later.items():
            if values is not None and not np.array_equal(values, inputs[i], equal_nan=True):
                cause = f"its saved {names[i]} was overwritten between forward and backward"
                yield self._rerun(cause, call, arrays | {f"later{i}": values})
        if wanted and self.observed.circumstance == RECOMPUTED:
            yield self._rerun(RECOMPUTED, call | {"checkpoint": True}, arrays)

    def _rerun(self, cause: str, call: Table, arrays: Table) -> Rerun:
        def results() -> list[Any]:
            with unseen(saving=True), same_draws(call["inputs"][0]["device"]):
                return list(alone.execute(self.function, call, arrays).values())

        code = self.code()
        case = {"module": alone.__name__, "call": call, "inputs": arrays, "code": code}
        return Rerun(cause, results, None if code is None else partial(dict, case))


def _encoded(value: Any) -> Any:
    if isinstance(value, Slot):
        return {"tensor": value.number}
    if isinstance(value, list | tuple):
        return [_encoded(x) for x in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    return None if isinstance(value, torch.Generator) else value
