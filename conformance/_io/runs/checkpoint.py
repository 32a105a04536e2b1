"""``checkpoint.safetensors``: weights, optimizer state and position, in no framework's form."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from conformance._core.arrays import checksum
from conformance._core.contract import Array, Part
from conformance._core.errors import CannotJudge
from conformance._io.files import check_format, write_failure
from conformance._io.recipes import Recipe
from conformance._io.recipes.length import with_period
from conformance._io.runs.run import jsonable
from conformance._io.runs.state import RunState

State = dict[Part, dict[str, Array]]

FORMAT = 1
FILE_NAME = "checkpoint.safetensors"
_STAGED = "checkpoint.partial"
"""A folder, since the library writes through a hidden file whose name it chooses."""
_KEY = "conformance"
_SKETCHES = "opening."
_FREE = ("data.path", "data.eval_batch_size", "data.eval_limit", "optimizer.implementation")
_EARLIER = "Restore it, or start again with --overwrite."


class Scaling(msgspec.Struct):
    """The state of dynamic loss scaling; see `MonitoredTrainer.scaling`."""

    scale: float
    steps: int
    last_scale: float
    overflows: int


class CheckpointHeader(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    target: str
    dtype: str
    settings: dict[str, Any]
    """Those of the recipe's that a run cannot change on its way."""
    data: str
    """The data's fingerprint."""
    weights: str
    """The digest of the initial weights."""
    state: RunState = msgspec.field(name="standing")
    checksum: int = 0
    scaling: Scaling | None = None


def binding_settings(recipe: Recipe) -> dict[str, Any]:
    """In the form that they have after a trip through JSON."""
    document = json.loads(msgspec.json.encode(with_period(recipe)))
    tables = ("model", "data", "optimizer", "schedule", "parallel")
    flat = {f"{table}.{key}": x for table in tables for key, x in document[table].items()}
    return {"seed": recipe.seed} | {key: x for key, x in flat.items() if key not in _FREE}


def stage(
    folder: Path, header: CheckpointHeader, state: State, sketches: Mapping[str, Array]
) -> None:
    """Write it under another name, so that `commit` can switch several targets' at once."""
    arrays = {_prefix(part) + name: x for part, own in state.items() for name, x in own.items()}
    arrays |= {_SKETCHES + name: x for name, x in sketches.items()}
    header.checksum = _checksum(arrays)
    path = folder / _STAGED / FILE_NAME
    try:
        path.parent.mkdir(exist_ok=True)
        save_file(arrays, path, {_KEY: json.dumps(jsonable(header))})
        # The library gives it mode 0600. The new folder's tells what the umask allows.
        path.chmod(path.parent.stat().st_mode & 0o666)
        with path.open("rb") as file:
            os.fsync(file.fileno())
    except (OSError, SafetensorError) as error:
        shutil.rmtree(path.parent, ignore_errors=True)
        raise write_failure(folder / FILE_NAME, error) from None


def commit(folder: Path) -> None:
    (folder / _STAGED / FILE_NAME).replace(folder / FILE_NAME)
    (folder / _STAGED).rmdir()


def remove(folder: Path) -> None:
    (folder / FILE_NAME).unlink(missing_ok=True)


def leftovers(folder: Path) -> Iterator[Path]:
    """Of a killed run."""
    if not (staged := folder / _STAGED).is_symlink():
        yield from staged.glob("*")
    yield staged


def remove_leftovers(folder: Path) -> None:
    """Only for whoever has claimed the folder."""
    for path in list(leftovers(folder)):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink(missing_ok=True)


def load_header(path: Path) -> CheckpointHeader:
    with _opened(path) as file:
        if _KEY not in (metadata := file.metadata() or {}):
            raise CannotJudge(
                f"{path} is no checkpoint of `conformance run`. For weights alone, use --weights."
            )
        document = json.loads(metadata[_KEY])
        check_format(path, document, FORMAT, _EARLIER)
        return msgspec.convert(document, CheckpointHeader, strict=False)


def load_tensors(path: Path, header: CheckpointHeader) -> tuple[State, dict[str, Array]]:
    """The trainer's state, and the sketches of its first steps."""
    with _opened(path) as file:
        names = file.keys()
        arrays = {name: file.get_tensor(name) for name in names}
        if _checksum(arrays) != header.checksum:
            raise ValueError("its checksum is wrong")

    def under(prefix: str) -> dict[str, Array]:
        return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}

    parts: tuple[Part, ...] = ("value", "velocity", "mean", "square")
    return {part: own for part in parts if (own := under(_prefix(part)))}, under(_SKETCHES)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise CannotJudge(f"there is no checkpoint at {path}.")
    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call,unused-ignore]
            yield file
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise CannotJudge(f"{path} is truncated or damaged ({error}). {_EARLIER}") from None


def _prefix(part: Part) -> str:
    return "model." if part == "value" else f"optimizer.{part}."


def _checksum(arrays: Mapping[str, Array]) -> int:
    return checksum(arrays[name] for name in sorted(arrays))
