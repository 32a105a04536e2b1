"""Reading what ``torch.save`` wrote, without torch: its zip format, and the one before 1.6."""

import math
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.errors import CannotJudge
from conformance._io.pickles import Damaged, as_text, unpickle
from conformance._io.weights.formats import flatten, floats

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_FLOATS = {"Half": "<f2", "BFloat16": "bfloat16", "Float": "<f4", "Double": "<f8"}
_WIDTHS = {"Byte": 1, "Char": 1, "Bool": 1, "Short": 2, "Half": 2, "BFloat16": 2, "Int": 4}
_WIDTHS |= {"Float": 4, "Long": 8, "Double": 8}


@dataclass(frozen=True)
class _Storage:
    key: str
    kind: str


@dataclass(frozen=True)
class _View:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_READERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _View,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}


def read_zip(path: Path, most_bytes: int) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > most_bytes:
                raise CannotJudge(f"{path} unpacks to over the limit of {most_bytes // 2**30} GiB.")
            names = archive.namelist()
            main = next((x for x in names if x.partition("/")[2] == "data.pkl"), None)
            if main is None:
                raise Damaged("it is a zip archive that torch.save did not write")
            root = main.removesuffix("data.pkl")
            if f"{root}constants.pkl" in names:
                raise CannotJudge(f"{path} is a TorchScript program. Save its state_dict().")
            with archive.open(main) as file:
                saved = unpickle(file, _READERS, _storage)
            return _tensors(saved, lambda key: archive.read(f"{root}data/{key}"))
    except (EOFError, RuntimeError, ValueError, zlib.error) as error:
        raise Damaged(error) from None


def read_legacy(path: Path) -> Arrays:
    """Three small pickles, the object, its storages' keys, and then each storage's bytes."""
    widths: dict[str, int] = {}

    def note(identity: Any) -> Any:
        if isinstance(storage := _storage(identity), _Storage):
            widths[storage.key] = _WIDTHS[storage.kind]
        return storage

    contents, end = {}, path.stat().st_size
    with path.open("rb") as file:
        *_, saved, keys = (unpickle(file, _READERS, note) for _ in range(5))
        for key in map(as_text, keys if isinstance(keys, list) else ()):
            size = int.from_bytes(file.read(8), "little") * widths.get(key, 0)
            if not size <= end - file.tell():
                raise Damaged(f"a tensor at offset {file.tell()} is cut off")
            contents[key] = file.read(size)
    return _tensors(saved, contents.__getitem__)


def _storage(identity: Any) -> Any:
    """A `_Storage`, or a module's class. Each class is a `Stub`, as for ``torch.FloatStorage``."""
    if as_text(identity[0]) != "storage":
        return identity[1]
    kind = identity[1].name.rpartition(".")[2].removesuffix("Storage")
    return _Storage(as_text(identity[2]), kind)


def _tensors(saved: Any, read: Callable[[str], bytes]) -> Arrays:
    storages: dict[_Storage, Array] = {}

    def as_tensor(view: Any) -> Array | None:
        if not isinstance(view, _View):
            return None
        storage, dtype = view.storage, _FLOATS.get(view.storage.kind)
        if storage not in storages:
            storages[storage] = floats(read(storage.key), dtype)
        flat = storages[storage]
        if not dtype or not math.prod(view.shape):
            return flat[:0]
        # The constructor refuses a view that reaches outside the buffer.
        strides = [stride * flat.itemsize for stride in view.strides]
        return np.ndarray(view.shape, flat.dtype, flat, view.offset * flat.itemsize, strides)

    return flatten(saved, as_tensor)
