"""A script's golden on disk: ``script.json``, and a file of tensors that it names.

The JSON has each step's record, with the name of a tensor in the place of each array.
"""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from conformance._audit.steps.noise import Noise
from conformance._audit.trusted import Probe
from conformance._audit.worker.recording.record import Step
from conformance._audit.worker.recording.weights import Held, Model
from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io.files import (
    check_format,
    check_size,
    encode_json,
    locked,
    read_json,
    read_start,
    reading,
    write_atomically,
)
from conformance._io.ownership import NotOurs

FORMAT = 1
FILE_NAME = "script.json"
FIX = "Store it again with --update-golden."
MOST_BYTES = 2**32
_MOST_TEXT_BYTES = 2**27
_START = re.compile(r'\{\s*"format": (\d{1,9}),\s*"command": \[')
_TENSORS = re.compile(r"tensors-[0-9a-f]{12}\.safetensors")
_STORED = (
    *("number", "sizes", "start", "weights", "parts", "ready", "unclipped", "applied", "buffers"),
    *("old", "gradient", "new", "settled", "values", "slopes", "modules", "batch", "dtypes"),
    *("settings", "has_optimizer", "precision", "clipping", "losses", "unscaling", "overflows"),
    "draws",
)
"""The fields of a step that a comparison reads on the trusted side."""


class Facts(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    command: list[str]
    """Without its secrets."""
    made_on: dict[str, str]
    frameworks: dict[str, str]
    dtype: str


class _Header(Facts, kw_only=True):
    tensors: str
    """The file beside it. Its name holds the digest of both files."""
    steps: list[list[dict[str, Any]]]
    weights: list[list[dict[str, Any]]]
    probes: list[list[list[dict[str, Any]]]]


@dataclass
class Golden:
    facts: Facts
    steps: list[list[Step]]
    weights: list[list[Model]]
    """Both by rank, and then by step."""
    probes: list[Probe]


def load_golden(folder: Path) -> Golden:
    path = folder / FILE_NAME
    header = read_json(path, _Header, FORMAT, FIX, _MOST_TEXT_BYTES)
    file = folder / Path(header.tensors).name
    with reading(file):
        content = file.read_bytes() if file.is_file() and file.stat().st_size <= MOST_BYTES else b""
    if _name(content, header) != file.name:
        raise CannotJudge(
            f"{file} is missing, damaged or a Git LFS pointer, or {FILE_NAME} was edited. {FIX}"
        )
    arrays = safetensors.numpy.load(content)
    steps, weights, probes = _unpacked([header.steps, header.weights, header.probes], arrays)
    return Golden(
        Facts(**{k: getattr(header, k) for k in Facts.__struct_fields__}),
        [[Step(**x) for x in rank] for rank in steps],
        [[{k: Held(*held) for k, held in x.items()} for x in rank] for rank in weights],
        [[[Noise(**x) for x in rank] for rank in probe] for probe in probes],
    )


def require_replaceable(folder: Path) -> None:
    """Refuse a file of the user's, and a golden of a later release."""
    if (path := folder / FILE_NAME).is_file():
        if not (start := _START.match(read_start(path))):
            raise NotOurs("--golden-dir", path, "train-conformance did not write")
        check_format(path, {"format": int(start[1])}, FORMAT, FIX)


def save_golden(folder: Path, golden: Golden) -> None:
    """The header goes last, so that a golden is whole whenever the command is killed."""
    arrays: dict[str, Array] = {}
    steps = [[{k: getattr(x, k) for k in _STORED} for x in rank] for rank in golden.steps]
    probes = [[[vars(x) for x in rank] for rank in probe] for probe in golden.probes]
    tables = _packed({"steps": steps, "weights": golden.weights, "probes": probes}, arrays)
    check_size(f"the golden {folder}", sum(x.nbytes for x in arrays.values()), MOST_BYTES - 2**27)
    header = _Header(**msgspec.structs.asdict(golden.facts), tensors="", **tables)
    content = safetensors.numpy.save(arrays)
    header.tensors = _name(content, header)
    text = encode_json(header)
    check_size(f"the golden {folder / FILE_NAME}", len(text), _MOST_TEXT_BYTES)
    with locked(folder):
        require_replaceable(folder)
        earlier = _tensors_of(folder)
        write_atomically(folder / header.tensors, content)
        write_atomically(folder / FILE_NAME, text)
        if earlier and earlier != header.tensors:
            (folder / earlier).unlink(missing_ok=True)


def _tensors_of(folder: Path) -> str:
    """The file that the golden there names."""
    path = folder / FILE_NAME
    found = _TENSORS.search(read_start(path) if path.is_file() else "")
    return found[0] if found else ""


def _name(content: bytes, header: _Header) -> str:
    digest = hashlib.sha256(content)
    digest.update(msgspec.json.encode([header.dtype, header.steps, header.weights, header.probes]))
    return f"tensors-{digest.hexdigest()[:12]}.safetensors"


def _packed(value: Any, arrays: dict[str, Array]) -> Any:
    """As JSON. Equal arrays, such as a frozen weight in each step, are stored once."""
    if isinstance(value, np.ndarray):
        own = np.array(value, order="C")
        name = hashlib.sha256(f"{own.dtype}{own.shape}".encode() + own.tobytes()).hexdigest()[:16]
        arrays[name] = own
        return f"<{name}>"
    if isinstance(value, dict):
        return {k: _packed(x, arrays) for k, x in value.items()}
    if isinstance(value, list | tuple):
        return [_packed(x, arrays) for x in value]
    value = value.item() if isinstance(value, np.generic) else value
    return f"<{value}>" if isinstance(value, float) and not math.isfinite(value) else value


def _unpacked(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, dict):
        return {k: _unpacked(x, arrays) for k, x in value.items()}
    if isinstance(value, list):
        return [_unpacked(x, arrays) for x in value]
    if value in ("<inf>", "<-inf>", "<nan>"):
        return float(value[1:-1])
    return arrays.get(value[1:-1], value) if isinstance(value, str) else value
