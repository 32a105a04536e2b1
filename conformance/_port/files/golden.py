"""A trusted model's golden: all that its port is held to, so that it need not run again."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from conformance._core.contract import Array, Arrays
from conformance._core.errors import CannotJudge
from conformance._io.files import NewerFormat, locked, read_json, write_atomically, write_json
from conformance._port.files.drops import Drops, DropsHeader, stored_drops
from conformance._port.files.survey import Settings, Survey
from conformance._port.files.tape import drawn
from conformance._port.worker.groups import group, named
from conformance._port.worker.masks import find_cutoff


@dataclass(frozen=True)
class TrustedTensor:
    value: Array
    scale: float
    """How far it moves for each unit of relative noise, plus its own size."""
    jumps: Any
    """How far each element may change where rounding crosses a non-differentiable point."""
    beside: float = 0.0
    """For a gradient that is truly zero, the size of the one against which it is measured."""


@dataclass(frozen=True)
class TrustedReplay:
    tape: Arrays
    """The groups `value` and `gradient`, by point."""
    moved: Arrays
    """The buffers after a step, on which the eval runs."""
    expected: dict[str, TrustedTensor]
    """By ``<phase>:<point or tensor>``, and the suffix of a mask's part."""
    condensed: bool
    """The values are sketches."""
    cutoffs: dict[str, float] = field(default_factory=dict)
    """For each result that holds a mask, the size at which it is split."""
    undefined: list[str] = field(default_factory=list)
    """The results in which the trusted model has NaN."""
    drowned: list[str] = field(default_factory=list)
    """The results whose sketches show only their masks."""

    @property
    def points(self) -> list[str]:
        return list(group(self.tape, "value"))


@dataclass(frozen=True)
class TrustedTraining:
    names: dict[str, list[str]]
    """The tensors behind "gradients" and "buffers"."""
    trajectory: Arrays
    bounds: dict[str, list[float]]


@dataclass(frozen=True)
class Updates:
    """What a user's optimizer does. Keys are the trusted names of weights."""

    names: dict[str, str]
    """That side's own."""
    rates: Array
    """[step, weight], of one weight for each group."""
    settings: dict[str, Settings]
    moves: Arrays
    """[step, element], in the probe."""


@dataclass(frozen=True)
class TrustedUpdates(Updates):
    leaders: list[str]
    """The weights behind `rates`."""
    step: int
    """At which the schedule is held in the probe."""
    noise: Arrays
    """[step, kind of element]: what rounding may add to a move."""


class UpdatesHeader(msgspec.Struct):
    settings: dict[str, Settings]
    leaders: list[str]
    step: int


FORMAT = 1
FILE_NAME = "model.json"
_MOST_TEXT_BYTES = 2**26
_MOST_BYTES = 2**31
_FIX = "Write it with --against, --against-model and --update-golden."
_FLOAT64_NOISE = 1e-7
_DROWNS_FROM = 500


class PortGoldenHeader(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    trusted: str
    made_on: dict[str, str]
    inputs_digest: str
    """Of the recipe's settings and batches."""
    losses: list[float]
    bounds: dict[str, list[float]]
    map: dict[str, str]
    divergences: list[str]
    tensors: str = ""
    """The file beside it. Its name holds its digest."""
    names: dict[str, list[str]]
    survey: Survey
    cutoffs: dict[str, float] | None = None
    """As in `TrustedReplay`. None in a golden that was sketched with its masks left in."""
    undefined: list[str] = []
    batches: list[list[str]] = []
    """The names in each of the user's own batches, which lie among the tensors."""
    updates: UpdatesHeader | None = None
    drops: DropsHeader | None = None
    """None if the trusted model draws no random numbers, or if they were not measured."""


@dataclass(frozen=True)
class PortGolden:
    header: PortGoldenHeader
    weights: Arrays
    levels: Arrays
    """The quantiles from which the replay's tape is drawn."""
    replay: TrustedReplay
    training: TrustedTraining
    unsaved: Arrays
    """The trusted model's tensors that no checkpoint carries, as it builds them."""
    batches: list[Arrays]
    updates: TrustedUpdates | None
    drops: Drops | None


def golden_folder(root: Path, recipe: str, factory: str) -> Path:
    name = re.sub(r"[^\w.]+", "-", factory.rpartition("/")[2].replace(".py:", ":"))
    return root / recipe / name


def load_port_golden(folder: Path) -> PortGolden:
    path = folder / FILE_NAME
    if not path.exists():
        raise CannotJudge(f"there is no golden {path}. {_FIX}")
    header = read_json(path, PortGoldenHeader, FORMAT, _FIX, _MOST_TEXT_BYTES)
    file = folder / Path(header.tensors).name
    whole = file.is_file() and file.stat().st_size <= _MOST_BYTES
    if not whole or _name(content := file.read_bytes(), header) != file.name:
        raise CannotJudge(
            f"{file} is missing, damaged or a Git LFS pointer, or {path.name} was edited. {_FIX}"
        )
    arrays = safetensors.numpy.load(content)
    levels = group(arrays, "levels")
    expected = {k: TrustedTensor(x[0], x[1, 0], x[2]) for k, x in group(arrays, "expected").items()}
    replay = TrustedReplay(
        tape=drawn(levels, header.survey.points),
        moved=group(arrays, "moved"),
        expected=expected,
        condensed=True,
        cutoffs=header.cutoffs or {},
        undefined=header.undefined,
        drowned=_drowned(levels) if header.cutoffs is None else [],
    )
    losses = {"loss": np.reshape(header.losses, (-1, 1, 1))}
    training = TrustedTraining(header.names, group(arrays, "training") | losses, header.bounds)
    batches = [{k: arrays[f"batch {i}:{k}"] for k in own} for i, own in enumerate(header.batches)]
    updates = None
    if own := header.updates:
        names, moves = {name: name for name in own.settings}, group(arrays, "moves")
        given = names, arrays["rates:"], own.settings, moves, own.leaders, own.step
        updates = TrustedUpdates(*given, group(arrays, "noise"))
    weights, unsaved = group(arrays, "weight"), group(arrays, "unsaved")
    drops = stored_drops(header.drops, group(arrays, "drops")) if header.drops else None
    return PortGolden(header, weights, levels, replay, training, unsaved, batches, updates, drops)


def require_fresh(folder: Path, golden: PortGolden, inputs_digest: str) -> None:
    if golden.header.inputs_digest != inputs_digest:
        path = folder / FILE_NAME
        raise CannotJudge(f"{path} is stale: the recipe or its data have changed. {_FIX}")


def save_port_golden(folder: Path, golden: PortGolden) -> str:
    """Say what happened. Movement within float64 noise is no change."""
    path = folder / FILE_NAME
    with locked(folder):
        try:
            if _same(load_port_golden(folder), golden):
                return f"{path}: unchanged"
        except NewerFormat:
            raise
        except CannotJudge:
            pass
        change = "replaced" if path.exists() else "new"
        content = safetensors.numpy.save(_arrays(golden))
        name = _name(content, golden.header)
        write_atomically(folder / name, content)
        write_json(path, msgspec.structs.replace(golden.header, tensors=name))
        for old in (x for x in folder.glob("tensors-*.safetensors") if x.name != name):
            old.unlink()
    return f"{path}: {change}"


def _drowned(levels: Arrays) -> list[str]:
    own = group(levels, "value")
    masked = [name for name, x in own.items() if (find_cutoff(x) or 0) >= _DROWNS_FROM]
    return [f"{phase}:{name}" for phase in ("forward", "backward", "eval") for name in masked]


def _arrays(golden: PortGolden) -> Arrays:
    expected = {
        name: np.stack(np.broadcast_arrays(x.value, x.scale, x.jumps))
        for name, x in golden.replay.expected.items()
    }
    groups = {"weight": golden.weights, "levels": golden.levels, "moved": golden.replay.moved}
    groups |= {"expected": expected, "training": golden.training.trajectory}
    groups |= {"unsaved": golden.unsaved} | {f"batch {i}": x for i, x in enumerate(golden.batches)}
    if own := golden.updates:
        groups |= {"rates": {"": own.rates}, "moves": own.moves, "noise": own.noise}
    if golden.drops:
        groups["drops"] = golden.drops.arrays
    return {name: np.array(x, order="C") for name, x in named(**groups).items()}


def _name(content: bytes, header: PortGoldenHeader) -> str:
    """It also covers what in the header describes those tensors."""
    digest = hashlib.sha256(content)
    lengths = {name: len(own) for name, own in (header.bounds | {"": header.losses}).items()}
    described: list[object] = [header.names, lengths, header.survey.points, header.survey.tensors]
    described += filter(None, (header.cutoffs, header.undefined, header.batches, header.updates))
    described += filter(None, [header.drops])
    digest.update(msgspec.json.encode(described, order="sorted"))
    return f"tensors-{digest.hexdigest()[:12]}.safetensors"


def _same(old: PortGolden, new: PortGolden) -> bool:
    a, b = old.replay.expected, new.replay.expected
    return (
        (old.header.survey, old.header.map) == (new.header.survey, new.header.map)
        and old.header.inputs_digest == new.header.inputs_digest
        and (old.header.updates, old.header.drops) == (new.header.updates, new.header.drops)
        and all(
            x.shape == y.shape and np.allclose(x, y, _FLOAT64_NOISE, 0, equal_nan=True)
            for x, y in zip(_of_updates(old), _of_updates(new), strict=True)
        )
        and _same_effects(old.drops, new.drops)
        and (old.header.names, old.unsaved.keys()) == (new.header.names, new.unsaved.keys())
        and all(np.array_equal(old.unsaved[k], x, equal_nan=True) for k, x in new.unsaved.items())
        and (old.replay.drowned, old.replay.undefined) == ([], new.replay.undefined)
        and all(np.array_equal(old.weights[name], x) for name, x in new.weights.items())
        and np.allclose(old.header.losses[0], new.header.losses[0], rtol=_FLOAT64_NOISE)
        and a.keys() == b.keys()
        and all(
            np.abs(a[k].value - x.value).max() <= _FLOAT64_NOISE * x.scale for k, x in b.items()
        )
    )


def _same_effects(old: Drops | None, new: Drops | None) -> bool:
    """Of two with one header."""
    a, b = (x.arrays if x else {} for x in (old, new))
    return all(np.allclose(a[name], x, _FLOAT64_NOISE, _FLOAT64_NOISE) for name, x in b.items())


def _of_updates(golden: PortGolden) -> list[Array]:
    own = golden.updates
    return [own.rates, *(own.moves[name] for name in sorted(own.moves))] if own else []
