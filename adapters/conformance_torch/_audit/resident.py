"""Large tensors, which are judged where they are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from conformance import Resident
from conformance_torch._audit import internals
from conformance_torch._audit.alone import array
from conformance_torch._audit.tensors import is_dense, unseen

LARGEST_COPIED = 2**15
"""Up to so many elements, a tensor goes to the host."""


def piece_on(device: Any) -> int:
    """What fits a processor's cache, or keeps an accelerator busy."""
    return 2**18 if device.type == "cpu" else 2**22


@dataclass(frozen=True)
class Device:
    place: Any
    xp = torch

    @property
    def piece(self) -> int:
        return piece_on(self.place)

    def wide(self, values: Any) -> Any:
        with unseen():
            own = values.tensor if isinstance(values, Held) else torch.from_numpy(np.array(values))
            dtype = torch.float64 if own.is_floating_point() else own.dtype
            return own.to(self.place, dtype, memory_format=torch.contiguous_format).contiguous()

    def uniform(self, shape: tuple[int, ...], seed: int) -> Any:
        with unseen():
            drawn = torch.empty(shape, dtype=torch.float64, device=self.place)
            return drawn.uniform_(-1, 1, generator=torch.Generator(self.place).manual_seed(seed))


class Held(Resident):
    def __init__(self, tensor: Any, is_shared: bool = False) -> None:
        self._tensor, self.shape, self.device = tensor, tuple(tensor.shape), Device(tensor.device)
        self.is_shared = is_shared
        """It is the script's own memory, and no copy."""
        is_short = tensor.is_floating_point() and tensor.element_size() < 4
        self.dtype = np.dtype("float32" if is_short else str(tensor.dtype).removeprefix("torch."))

    @property
    def tensor(self) -> Any:
        if self._tensor.numel() and not self._tensor.untyped_storage().nbytes():
            raise RuntimeError("the script has freed the memory of an input")
        return self._tensor

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        with unseen():
            return np.asarray(array(self.tensor, copy=bool(copy)), dtype)

    def __getitem__(self, slices: Any) -> "Held":
        with unseen():
            return Held(self.tensor[slices])

    def reshape(self, *shape: int) -> "Held":
        with unseen():
            return Held(self.tensor.reshape(shape))

    def copy(self) -> "Held":
        with unseen():
            return Held(_copied(self.tensor))

    def sum(self) -> float:
        with unseen():
            own = self.tensor
            return float(own.sum() if own.element_size() >= 4 else own.sum(dtype=torch.float32))

    def keep(self) -> None:
        """Before the script overwrites it."""
        self._tensor, self.is_shared = self.copy().tensor, False


def _copied(tensor: Any) -> Any:
    """What is only expanded stays so."""
    distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor[distinct].clone().expand(tensor.shape)


def held(tensor: Any, copy: bool = False) -> Any:
    """As the audit takes it: a NumPy array if it is small or unusual, and otherwise a `Held`."""
    own = internals.local_part(tensor)
    if not is_dense(own) or own.is_complex() or own.numel() <= LARGEST_COPIED:
        return array(tensor, copy)
    own = own.detach().resolve_neg()
    return Held(_copied(own)) if copy else Held(own, is_shared=True)


def zeros_like(values: Any) -> Any:
    """They take no memory."""
    if isinstance(values, Held):
        return Held(values.tensor.new_zeros(()).expand(values.shape))
    return np.broadcast_to(np.zeros((), values.dtype), values.shape)


def placeholder(tensor: Any) -> Any:
    """For the input of a view, whose values do not matter to its gradient."""
    if is_dense(tensor) and tensor.is_floating_point() and tensor.numel() > LARGEST_COPIED:
        return zeros_like(Held(tensor.detach()))
    return np.broadcast_to(np.float32(0), (*tensor.shape, *[2] * tensor.is_complex()))


def added(total: Any, values: Any, sign: int = 1) -> Any:
    """In float64. `total` may be None."""
    if isinstance(values, Held):
        own = sign * values.device.wide(values)
        return Held(own if total is None else own + values.device.wide(total))
    own = sign * values.astype(np.float64)
    return np.asarray(own if total is None else own + total)


def on_device(values: Any, layout: dict[str, Any]) -> Any:
    """In float64, on the device that the script had it on."""
    return Device(torch.device(layout["device"])).wide(values)
