"""Large tensors that stay on their device, so that only summaries of them cross to the host."""

import math
from abc import ABC, abstractmethod
from typing import Any, Protocol


class Device(Protocol):
    """Arithmetic beside the tensors. Its arrays have the operators and methods of NumPy's."""

    @property
    def xp(self) -> Any:
        """The framework's module, for `where`, `fmax` and others that it names as NumPy does."""

    @property
    def piece(self) -> int:
        """The elements to work on at a time."""

    def wide(self, values: Any) -> Any:
        """A `Resident` or a NumPy array as one of its own arrays, with floats in float64."""

    def uniform(self, shape: tuple[int, ...], seed: int) -> Any:
        """Numbers between -1 and 1, which leave the script's generators alone."""


class Resident(ABC):
    """It stands for a NumPy array, and ``np.asarray`` copies it to the host."""

    device: Device
    shape: tuple[int, ...]
    dtype: Any
    """NumPy's, as on the host."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: Any = None) -> Any: ...

    @abstractmethod
    def __getitem__(self, slices: Any) -> "Resident": ...

    @abstractmethod
    def reshape(self, *shape: int) -> "Resident": ...

    @abstractmethod
    def copy(self) -> "Resident":
        """On its device."""

    @abstractmethod
    def sum(self) -> float: ...


def device_of(*arrays: Any) -> Device | None:
    """Of the first that is resident."""
    return next((x.device for x in arrays if isinstance(x, Resident)), None)
