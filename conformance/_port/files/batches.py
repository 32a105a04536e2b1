"""A user's own batches: reading them from a file, and holding them to the limits."""

import hashlib
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from conformance._core.contract import Array, Arrays, TokenBatch
from conformance._core.errors import CannotJudge
from conformance._io.files import check_size, reading
from conformance._io.weights.formats import floats
from conformance._port.worker.factory import MOST_BATCHES

_MOST_BYTES = 2**28
_SAVE = "Save named arrays of numbers with numpy.savez or safetensors."
_KINDS = {"F": "<f", "I": "<i", "U": "<u"}


def read_batches(path: Path) -> list[Arrays]:
    """One batch, or those that ``conformance export`` wrote."""
    with reading(path), path.open("rb") as file:
        check_size(path, path.stat().st_size, _MOST_BYTES)
        try:
            found = _npz(path) if zipfile.is_zipfile(file) else _safetensors(path)
        except (
            *(ValueError, KeyError, EOFError, RuntimeError, MemoryError, SyntaxError),
            *(zipfile.BadZipFile, zlib.error, safetensors.SafetensorError),
        ) as error:
            raise CannotJudge(f"{path} is damaged, or holds no arrays ({error}). {_SAVE}") from None
    return _exported_steps(found) or [found]


def _exported_steps(found: Arrays) -> list[Arrays]:
    """The training batches, if the arrays have an export's names and its axis of steps."""
    own = {k: x for k, x in found.items() if not k.startswith("eval_") and k != "sizes"}
    axes = {k: x.ndim for k, x in own.items()}
    of_images = axes == {"images": 5, "labels": 2} and "eval_images" in found
    if not of_images and axes != dict.fromkeys(TokenBatch._fields, 3):
        return []
    steps, sizes = min(MOST_BATCHES, *map(len, own.values())), found.get("sizes", np.empty(0))
    short = dict(enumerate(sizes.ravel().tolist())) if sizes.dtype.kind in "iu" else {}
    return [{k: x[step, : short.get(step)] for k, x in own.items()} for step in range(steps)]


def _npz(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as archive:
        check_size(path, sum(x.file_size for x in archive.zip.infolist()), _MOST_BYTES)
        return {name: np.asarray(archive[name]) for name in archive.files}


def _safetensors(path: Path) -> Arrays:
    found = {}
    for name, view in sorted(safetensors.deserialize(path.read_bytes())):  # type: ignore[no-untyped-call,unused-ignore]
        word = view["dtype"]
        dtype = {"BF16": "bfloat16", "BOOL": "?"}.get(
            word
        ) or f"{_KINDS[word[0]]}{int(word[1:]) // 8}"
        found[name] = floats(view["data"], dtype).reshape(view["shape"])
    return found


def checked(batches: list[Arrays], source: str) -> list[Arrays]:
    """With floats in float32, and other numbers in types that every framework has."""
    if not batches or not all(any(x.ndim for x in batch.values()) for batch in batches):
        raise CannotJudge(f"{source} gives no arrays. {_SAVE}")
    if len(batches) > MOST_BATCHES:
        raise CannotJudge(f"{source} gives over the limit of {MOST_BATCHES} batches. Take fewer.")
    check_size(source, sum(x.nbytes for batch in batches for x in batch.values()), _MOST_BYTES)
    for index, batch in enumerate(batches):
        if batch.keys() != batches[0].keys():
            names = f"({', '.join(batch)}), but the first has ({', '.join(batches[0])})"
            raise CannotJudge(f"batch {index} of {source} has {names}. Give all the same names.")
        for name, x in batch.items():
            if x.dtype.kind == "c":
                fix = "Give its real and imaginary parts as floats."
                raise CannotJudge(f"in {source}, `{name}` is {x.dtype}. {fix}")
            if x.dtype.kind not in "biuf" or not x.size or np.isnan(x).any():
                problem = "is empty, holds NaN, or holds other things than numbers"
                raise CannotJudge(f"in {source}, `{name}` {problem}. {_SAVE}")
    return [
        {name: _usual(batch[name], f"in {source}, `{name}`") for name in batches[0]}
        for batch in batches
    ]


def _usual(x: Array, label: str) -> Array:
    """Refuses a cast that would do more than round."""
    if x.dtype.kind == "f":
        return _in_float(x, np.float32 if x.ndim else np.float64, label)
    if (largest := int(x.max())) > np.iinfo(np.int64).max:
        raise CannotJudge(
            f"{label} holds {largest}, but the models get integers in int64, which ends at "
            "2**63 - 1. Reduce its values, or save it as `.view('int64')` if only the bits matter."
        )
    return x.astype(x.dtype.name if x.dtype.name in ("bool", "uint8") else np.int64)


def _in_float(x: Array, dtype: type[np.floating[Any]], label: str) -> Array:
    """An element may underflow beside a larger one, as the tail of a softmax does."""
    with np.errstate(over="ignore", under="ignore"):
        cast = x.astype(dtype)
    limits, finite = np.finfo(dtype), np.isfinite(x)
    given = f"but the models get it in {limits.dtype}"
    if (overflowed := finite & np.isinf(cast)).any():
        raise CannotJudge(
            f"{label} holds {x[overflowed][0]!s}, {given}, which ends at {limits.max:.1e}. "
            "Scale or clip it, or write infinity if that is meant."
        )
    largest = np.abs(x[finite]).max(initial=0)
    if largest < limits.smallest_normal and (changed := cast != x).any():
        raise CannotJudge(
            f"{label} holds {x[changed][0]!s}, {given}, which loses values below "
            f"{limits.smallest_normal:.1e}. Scale it up."
        )
    return cast


def batches_digest(batches: list[Arrays]) -> str:
    digest = hashlib.sha256()
    for name, x in (item for batch in batches for item in sorted(batch.items())):
        digest.update(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes())
    return digest.hexdigest()[:16]
