"""Recipes: what to train, in TOML, free of any framework."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from conformance._errors import CannotJudge
from conformance._files import read_document
from conformance._recipes.rules import idle_keys, problems
from conformance._toml import read_toml, suggest

FORMAT = 1
BUILT_IN = ("smoke", "standard", "classic")
MAX_IMAGE_BYTES = 2**29
MAX_BATCH_PIXELS = 32 * 224 * 224


class _Table(msgspec.Struct, frozen=True):
    def choices(self) -> dict[str, object]:
        """Defaults are left out, so that a new optional key makes no golden stale."""
        values = {x.name: (getattr(self, x.name), x.default) for x in msgspec.structs.fields(self)}
        return {
            key: value.choices() if isinstance(value, _Table) else value
            for key, (value, default) in values.items()
            if value != default
        }


class Model(_Table, frozen=True):
    name: Literal["resnet50"] = "resnet50"
    classes: Annotated[int, Meta(ge=6, le=25_000)] = 1000
    bn_eps: Annotated[float, Meta(ge=1e-12, le=1)] = 1e-5
    bn_momentum: Annotated[float, Meta(ge=1e-6, le=1)] = 0.1


class Init(_Table, frozen=True):
    last_bn_scale: Annotated[float, Meta(ge=0, le=10)] = 1.0


class Data(_Table, frozen=True):
    batch_size: Annotated[int, Meta(ge=1, le=256)]
    image_size: Annotated[int, Meta(ge=33, le=288)]


class Optimizer(_Table, frozen=True):
    learning_rate: Annotated[float, Meta(ge=1e-12, le=1e6)]
    name: str = "sgd"
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.0
    dampening: Annotated[float, Meta(ge=0, le=0.999999)] = 0.0
    nesterov: bool = False
    beta1: Annotated[float, Meta(ge=0, le=0.999999)] = 0.9
    beta2: Annotated[float, Meta(ge=0, le=0.999999)] = 0.999
    eps: Annotated[float, Meta(ge=1e-12, le=1)] = 1e-8
    implementation: str = "default"
    clip_norm: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    clip_value: Annotated[float, Meta(ge=1e-12, le=1e6)] | None = None


class Schedule(_Table, frozen=True):
    name: str = "constant"
    period: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    factor: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    minimum: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    warm_up_steps: Annotated[int, Meta(ge=0, le=10**9)] = 0
    warm_up_start: Annotated[float, Meta(ge=0, lt=1)] = 0.1


class Recipe(_Table, frozen=True):
    steps: Annotated[int, Meta(ge=1, le=1000)]
    data: Data
    optimizer: Optimizer
    format: int = 1
    name: str = ""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    model: Model = Model()
    init: Init = Init()
    schedule: Schedule = Schedule()

    @property
    def digest(self) -> str:
        """Covers the settings, not the name, comments or layout of the file."""
        settings = msgspec.structs.replace(self, name="").choices()
        return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:16]

    def to_toml(self) -> bytes:
        """Every setting that has an effect, defaults included."""
        document = msgspec.to_builtins(self)
        for table, key, _ in idle_keys(self):
            del document[table][key]
        for table in ("optimizer", "schedule"):
            document[table] = {key: x for key, x in document[table].items() if x is not None}
        return msgspec.toml.encode(document)


def load_recipe(source: str) -> Recipe:
    """Read a built-in recipe by name, or a TOML file by path."""
    path = Path(__file__).with_name(f"{source}.toml") if source in BUILT_IN else Path(source)
    if not path.exists():
        hint = suggest(source, list(BUILT_IN))
        raise CannotJudge(f"the recipe `{source}` is neither a file nor built in. {hint}")
    recipe = read_toml(path, Recipe, FORMAT)
    recipe = msgspec.structs.replace(recipe, name=recipe.name or path.stem)
    if not re.fullmatch(r"\w[\w .-]{0,63}", recipe.name):
        raise CannotJudge(
            f"{path}: the name {recipe.name!r} cannot name a golden's folder. Set `name` to at "
            "most 64 letters, digits, spaces, dots, dashes and underscores."
        )
    if problem := next(problems(recipe, read_document(path, FORMAT, "", toml=True)), None):
        raise CannotJudge(f"{path}: {problem}")
    pixels = recipe.data.batch_size * recipe.data.image_size**2
    if pixels > MAX_BATCH_PIXELS:
        raise CannotJudge(
            f"{path}: a batch is over the limit of 32 images of 224 px. "
            "Lower `data.batch_size` or `data.image_size`."
        )
    if recipe.steps * pixels * 3 * 4 > MAX_IMAGE_BYTES:
        raise CannotJudge(
            f"{path}: the images of all steps are over the limit of {MAX_IMAGE_BYTES // 2**20} "
            "MiB. Lower `steps`, `data.batch_size` or `data.image_size`."
        )
    return recipe
