"""The golden: ``reference.json``, and beside it the sketches that it names."""

import dataclasses
import hashlib
import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from conformance._core.axes import FULL
from conformance._core.errors import CannotJudge
from conformance._io.files import locked, read_json, write_atomically, write_json
from conformance._io.recipes import Recipe
from conformance._io.runs.run import EVALUATION, TRAINING, Trajectory, pack
from conformance._spec.conventions import FLOORED_LOGITS, Conventions

FORMAT = 1
FILE_NAME = "reference.json"
_SKETCHES = ("parameters", "gradients", "buffers", "logits")
_MAX_SKETCH_BYTES = 2**28
_FIX = "Restore it, or rewrite it: run the suite with `-m reference --update-golden`."

EnvelopeBounds = Mapping[str, Sequence[float]]
"""For each quantity, the relative error allowed at each step or evaluation."""


class Envelope(msgspec.Struct, frozen=True):
    """Bounds for one dtype: `margin` times the errors of `runs` runs perturbed by `noise`."""

    noise: float
    runs: int
    margin: float
    bounds: dict[str, list[Annotated[float, msgspec.Meta(ge=0, le=1e9)]]]


@dataclass(frozen=True)
class Golden:
    recipe_digest: str
    inputs_digest: str
    made_on: dict[str, str]
    trajectories: dict[Conventions, Trajectory]
    """The plain reference under ``()``, and its variants."""
    envelopes: dict[str, Envelope]

    @property
    def floored(self) -> bool:
        """Whether the floor on logits changes any of its losses."""
        return any(FLOORED_LOGITS in conventions for conventions in self.trajectories)


class _Variant(msgspec.Struct, omit_defaults=True, kw_only=True):
    conventions: Conventions
    losses: list[float] | None = None
    """Left out where the conventions do not change them."""
    eval_losses: list[float]


class _File(msgspec.Struct, kw_only=True):
    format: int
    recipe_digest: str
    inputs_digest: str
    losses: list[float]
    eval_losses: list[float]
    variants: list[_Variant]
    envelopes: dict[str, Envelope]
    sketches: str
    made_on: dict[str, str]


def load_golden(folder: Path, recipe: Recipe, inputs_digest: str) -> Golden:
    path = folder / FILE_NAME
    if not path.exists():
        raise CannotJudge(f"the golden {path} is missing. {_FIX}")
    with locked(folder):
        file = read_json(path, _File, FORMAT, _FIX)
        if file.recipe_digest != recipe.digest:
            raise CannotJudge(
                f"the golden {path} is stale: the recipe has changed. {_FIX} "
                "If this is another recipe, give it a `name` of its own."
            )
        if file.inputs_digest != inputs_digest:
            raise CannotJudge(f"the golden {path} is stale: the inputs have changed. {_FIX}")
        sketches = _read_sketches(folder, file.sketches)
    plain = _Variant(conventions=(), eval_losses=file.eval_losses)
    try:
        trajectories = {
            variant.conventions: Trajectory(
                losses=np.array(variant.losses or file.losses),
                eval_losses=np.array(variant.eval_losses),
                **{name: sketches[_key(variant.conventions, name)] for name in _SKETCHES},
            )
            for variant in (plain, *file.variants)
        }
        _check_sizes(trajectories, file.envelopes, recipe.steps)
    except (KeyError, ValueError) as error:
        raise CannotJudge(f"the golden {path} is damaged ({error!r}). {_FIX}") from None
    return Golden(
        file.recipe_digest, file.inputs_digest, file.made_on, trajectories, file.envelopes
    )


def load_losses(
    path: Path,
) -> tuple[tuple[str, str], dict[Conventions, list[float]], dict[str, list[float]]]:
    """Its digests, each variant's losses, and each dtype's bounds on them, without its recipe."""
    file = read_json(path, _File, FORMAT, _FIX)
    losses = {(): file.losses} | {x.conventions: x.losses or file.losses for x in file.variants}
    bounds = {dtype: x.bounds.get("loss", []) for dtype, x in file.envelopes.items()}
    lengths = {len(x) for x in (*losses.values(), *bounds.values())}
    if len(lengths) > 1 or not file.losses or not {"float32", "float64"} <= set(bounds):
        raise CannotJudge(f"the golden {path} is damaged (its losses or bounds). {_FIX}")
    return (file.recipe_digest, file.inputs_digest), losses, bounds


def save_golden(folder: Path, golden: Golden) -> None:
    """The sketches' name holds their digest, so replacing the JSON file switches both at once."""
    content = pack(
        {
            _key(conventions, name): array
            for conventions, trajectory in golden.trajectories.items()
            for name, array in dataclasses.asdict(trajectory).items()
            if name in _SKETCHES
        }
    )
    plain = golden.trajectories[()]
    variants = [
        _Variant(
            conventions=conventions,
            losses=None if np.array_equal(x.losses, plain.losses) else x.losses.tolist(),
            eval_losses=x.eval_losses.tolist(),
        )
        for conventions, x in golden.trajectories.items()
        if conventions
    ]
    file = _File(
        format=FORMAT,
        recipe_digest=golden.recipe_digest,
        inputs_digest=golden.inputs_digest,
        losses=plain.losses.tolist(),
        eval_losses=plain.eval_losses.tolist(),
        variants=variants,
        envelopes=golden.envelopes,
        sketches=_sketch_name(content),
        made_on=golden.made_on,
    )
    with locked(folder):
        write_atomically(folder / file.sketches, content)
        write_json(folder / FILE_NAME, file)
        for old in folder.iterdir():
            if _is_sketch_name(old.name) and old.name != file.sketches:
                old.unlink()


def _key(conventions: Conventions, name: str) -> str:
    return ".".join((*conventions, name))


def _sketch_name(content: bytes) -> str:
    return f"sketches-{hashlib.sha256(content).hexdigest()[:12]}.npz"


def _is_sketch_name(name: str) -> bool:
    return re.fullmatch(r"sketches-[0-9a-f]{12}\.npz", name) is not None


def _read_sketches(folder: Path, name: str) -> dict[str, NDArray[np.float64]]:
    path = folder / name
    if not _is_sketch_name(name) or not path.is_file():
        raise CannotJudge(f"the golden's sketches, {path}, are missing. {_FIX}")
    if path.stat().st_size > _MAX_SKETCH_BYTES:
        raise CannotJudge(f"{path} is over the limit of {_MAX_SKETCH_BYTES // 2**20} MiB. {_FIX}")
    content = path.read_bytes()
    damaged = CannotJudge(f"the golden's sketches, {path}, are truncated or damaged. {_FIX}")
    if _sketch_name(content) != name:
        raise damaged
    try:
        return dict(np.load(io.BytesIO(content), allow_pickle=False))
    except (ValueError, zipfile.BadZipFile):
        raise damaged from None


def _check_sizes(
    trajectories: dict[Conventions, Trajectory], envelopes: dict[str, Envelope], steps: int
) -> None:
    for x in trajectories.values():
        if (len(x.losses), len(x.gradients), len(x.eval_losses)) != (steps, steps, 2):
            raise ValueError(f"it does not hold {steps} losses and 2 eval losses")
        if not np.isfinite([*x.losses, *x.eval_losses]).all():
            raise ValueError("a loss is not finite")
    sizes = dict.fromkeys(TRAINING, steps) | dict.fromkeys(EVALUATION, 2)
    for dtype in {*FULL, *envelopes}:
        if {name: len(bounds) for name, bounds in envelopes[dtype].bounds.items()} != sizes:
            raise ValueError(f"the {dtype} bounds are incomplete")
