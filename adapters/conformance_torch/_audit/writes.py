"""Writes to tensors: those that the dispatcher announces, and those that it never sees.

Each call's results get a fingerprint, and the next call to read them compares it.
"""

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from conformance import Auditor, Observed
from conformance_torch._audit import internals
from conformance_torch._audit.fingerprints import Fingerprint
from conformance_torch._audit.resident import Held, held
from conformance_torch._audit.tensors import is_dense, is_distributed, is_plain

UNSEEN = "unseen_write"
_IGNORED = (
    "something that autograd does not see, such as a Triton kernel, changed {} after the call that "
    "made it, so the gradient leaves that out. Call it in a torch.autograd.Function"
)
_UNKNOWN = (
    "changed {}, outside any function or operator. To have it judged, call that kernel in a "
    "torch.autograd.Function or a torch.library.custom_op"
)


@dataclass(eq=False)
class Scope:
    """A custom function, operator or optimizer while it runs. It answers for unseen writes."""

    is_forward: bool = True
    is_opaque: bool = False
    """It did something that its calls do not show, and that has no meaning yet."""
    has_kernel: bool = False
    """Or something of that kind whose meaning is known."""
    uses_tf32: bool = False
    """It launched a Triton kernel that was compiled to multiply in TF32."""
    communicates: bool = False
    """With other ranks, which would not join a second run of it."""
    inner: list[Observed] = field(default_factory=list)
    """The custom functions and operators that it called."""


@dataclass(eq=False)
class _Record:
    fingerprint: Fingerprint
    is_in_graph: bool = False
    """Autograd knows the call that wrote it."""
    allocated_at: Any = None
    """The call that made an empty vector on the host. ATen itself puts lists of sizes into such."""
    doubt: tuple[str, str, bool] | None = None
    """What it means if it is read: for which operator, why, and whether that is a fault."""


def _storages(tensors: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for x in map(internals.local_part, tensors):
        if is_plain(x) and is_dense(x) and x.numel() and (own := x.untyped_storage()).nbytes():
            yield x, own


class Writes:
    """Its methods are to be called out of the script's sight."""

    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self._records = WeakKeyDictionary[Any, _Record]()
        self._holders = WeakKeyDictionary[Any, WeakSet[Held]]()
        self._in_flight = WeakSet[Any]()
        """Storages that collectives write to, in their own time."""

    def clear(self) -> None:
        self._records.clear()

    def hold(self, tensor: Any) -> Any:
        """Its present values, for later. A large one is copied only if something writes to it."""
        own = held(tensor)
        if not isinstance(own, Held):
            return own.copy()
        # NumPy may refill its own memory, and sharding frees and refills storages.
        if _is_data(tensor) or is_distributed():
            return own.copy()
        self._holders.setdefault(own.tensor.untyped_storage(), WeakSet()).add(own)
        return own

    def preserve(self, tensors: Iterable[Any]) -> None:
        """Before a write to them."""
        for _, storage in _storages(tensors):
            for own in self._holders.pop(storage, ()):
                own.keep()

    def forget(self, tensors: list[Any], for_ever: bool = False) -> None:
        """Before a write that is known of, but not followed."""
        self.preserve(tensors)
        for _, storage in _storages(tensors):
            self._records.pop(storage, None)
            if for_ever:
                self._in_flight.add(storage)

    def record(self, tensors: Iterable[Any], is_in_graph: bool = False) -> None:
        """After a write that was seen."""
        for x, storage in _storages(tensors):
            if record := self._record_of(storage):
                record.fingerprint.update(x, compare=False)
                record.is_in_graph, record.doubt, record.allocated_at = is_in_graph, None, None
            elif new := self._new_record(x, storage):
                new.is_in_graph = is_in_graph

    def allocated(self, tensor: Any) -> None:
        for x, storage in _storages([tensor]):
            if x.is_cpu and x.ndim == 1 and (record := self._record_of(storage)):
                record.allocated_at = _instructions()

    def _is_list(self, tensor: Any, record: _Record) -> bool:
        """It was made, filled with whole numbers and read within one call from Python."""
        is_one_call = record.allocated_at == _instructions()
        return is_one_call and not (tensor.is_complex() or tensor.double().frac().any())

    def changed(self, tensors: Iterable[Any]) -> list[Any]:
        """Those that something has written to unseen. Each change is told once."""
        found, storages = [], list[Any]()
        for x, storage in _storages(tensors):
            if not (record := self._record_of(storage)):
                self._new_record(x, storage)
            elif record.fingerprint.update(x, compare=True) or any(storage is y for y in storages):
                found.append(x)
                storages.append(storage)
        return found

    def notice(
        self, tensors: list[Any], scopes: list[Scope], what: str, no_data: bool = False
    ) -> None:
        """Before something reads them. `what` names one of them.

        If they are `no_data`, a write through NumPy is not taken for the loading of a batch.
        """
        changed = self.changed(tensors)
        changed = [x for x in changed if not self._is_list(x, self._records[x.untyped_storage()])]
        if scopes:
            scopes[-1].is_opaque |= bool(changed)
            return
        for _, storage in _storages(tensors):
            if (record := self._records.get(storage)) and record.doubt:
                (operator, why, is_fault), record.doubt = record.doubt, None
                if is_fault:
                    self._auditor.report("forward", operator, why)
                else:
                    self._auditor.unjudged("", operator, why)
        for x in changed:
            record, node = self._records[x.untyped_storage()], internals.base_of(x).grad_fn
            # A function that is written in C++ has a backward of its own.
            if record.is_in_graph and node and type(node).__name__ != "CppFunction":
                self._auditor.report("backward", UNSEEN, _IGNORED.format(what))
            elif not _is_data(x) or no_data:
                self._auditor.unjudged("", UNSEEN, _UNKNOWN.format(what))

    def doubt(self, tensors: Iterable[Any], operator: str, why: str, is_fault: bool) -> None:
        """It is reported if they are ever read outside a kernel."""
        for _, storage in _storages(tensors):
            if record := self._record_of(storage):
                record.doubt = operator, why, is_fault

    def _record_of(self, storage: Any) -> _Record | None:
        record = self._records.get(storage)
        return record if record and record.fingerprint.size == storage.nbytes() else None

    def _new_record(self, tensor: Any, storage: Any) -> _Record | None:
        if storage in self._in_flight or _is_data(tensor):
            return None
        record = self._records[storage] = _Record(Fingerprint(tensor))
        return record


def _instructions() -> list[tuple[Any, int]]:
    """What each frame outside the audit is in the middle of."""
    frames = (x for x, _ in traceback.walk_stack(None))
    others = (x for x in frames if not str(x.f_globals.get("__name__")).startswith("conformance"))
    return [(x.f_code, x.f_lasti) for x in others]


def _is_data(tensor: Any) -> bool:
    """Host memory that NumPy, a file or a copy from a device may fill, and that is not trained."""
    is_weight = isinstance(internals.base_of(tensor), torch.nn.Parameter)
    if tensor.requires_grad or is_weight or not tensor.is_cpu:
        return False
    is_pinned = torch.cuda.is_initialized() and tensor.is_pinned()
    return bool(is_pinned or not tensor.untyped_storage().resizable())
