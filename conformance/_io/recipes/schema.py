"""A recipe's keys, their ranges and their defaults."""

import hashlib
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from conformance._core.errors import CannotJudge
from conformance._spec.models import all_models, find_model
from conformance._spec.models.language import NO_PADDING, LanguageModel
from conformance._spec.models.model import Model
from conformance._spec.operator_spec import scalar

FORMAT = 1

_Count = Annotated[int, Meta(ge=1, le=10**9)]
_BatchSize = Annotated[int, Meta(ge=1, le=4096)]
_Size = Annotated[int, Meta(ge=1, le=2**16)]
_Mean = Annotated[float, Meta(ge=0, le=1)]
_Deviation = Annotated[float, Meta(ge=1e-3, le=1)]


class _Table(msgspec.Struct, frozen=True):
    def choices(self) -> dict[str, object]:
        """Defaults are left out, so that a new optional key makes no golden stale."""
        values = {x.name: (getattr(self, x.name), x.default) for x in msgspec.structs.fields(self)}
        return {
            key: value.choices() if isinstance(value, _Table) else value
            for key, (value, default) in values.items()
            if value != default
        }


class ModelTable(_Table, frozen=True):
    name: str = "resnet50"
    classes: Annotated[int, Meta(ge=2, le=25_000)] = 1000
    bn_eps: Annotated[float, Meta(ge=1e-12, le=1)] = 1e-5
    bn_momentum: Annotated[float, Meta(ge=1e-6, le=1)] = 0.1
    # A language model's. Loading a recipe fills in that model's defaults.
    vocabulary: Annotated[int, Meta(ge=2, le=2**20)] | None = None
    positions: _Count | None = None
    width: _Size | None = None
    inner_width: _Size | None = None
    blocks: Annotated[int, Meta(ge=1, le=256)] | None = None
    heads: _Size | None = None
    key_value_heads: _Size | None = None
    head_size: Annotated[int, Meta(ge=0, le=4096)] | None = None
    norm_eps: Annotated[float, Meta(ge=1e-12, le=1)] | None = None
    rotary_base: Annotated[float, Meta(ge=1, le=1e12)] | None = None
    tied_head: bool | None = None
    padding_index: Annotated[int, Meta(ge=NO_PADDING)] = NO_PADDING


class InitTable(_Table, frozen=True):
    last_bn_scale: Annotated[float, Meta(ge=0, le=10)] = 1.0
    weights: str = ""
    new_head: bool = False


class DataTable(_Table, frozen=True):
    batch_size: _BatchSize
    image_size: Annotated[int, Meta(ge=32, le=288)] = 0
    sequence_length: Annotated[int, Meta(ge=2, le=8192)] = 0
    path: str = ""
    """Empty for the built-in data, which take none of the keys below."""
    tokenizer: str = ""
    eval_batch_size: _BatchSize | None = None
    limit: _Count | None = None
    eval_limit: _Count | None = None
    augment: str = "none"
    centre_share: Annotated[float, Meta(ge=0.25, le=1)] = 1.0
    mean: tuple[_Mean, _Mean, _Mean] = (0.485, 0.456, 0.406)
    std: tuple[_Deviation, _Deviation, _Deviation] = (0.229, 0.224, 0.225)


class OptimizerTable(_Table, frozen=True):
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
    decay_norms_and_biases: bool = False
    """Of a language model. Any other's always decay."""


class ScheduleTable(_Table, frozen=True):
    name: str = "constant"
    period: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    factor: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    minimum: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    warm_up_steps: Annotated[int, Meta(ge=0, le=10**9)] = 0
    warm_up_start: Annotated[float, Meta(ge=0, lt=1)] = 0.1


class ParallelTable(_Table, frozen=True):
    ranks: Annotated[int, Meta(ge=1, le=256)] = 1
    accumulation: Annotated[int, Meta(ge=1, le=256)] = 1

    @property
    def shards(self) -> int:
        """The equal parts of a batch. Each has its own batch-norm statistics."""
        return self.ranks * self.accumulation


class Recipe(_Table, frozen=True):
    data: DataTable
    optimizer: OptimizerTable
    steps: _Count = 0
    epochs: Annotated[int, Meta(ge=1, le=10**5)] = 0
    """Training ends after `steps` or `epochs`, whichever comes first. Zero means not given."""
    format: int = FORMAT
    name: str = ""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    model: ModelTable = ModelTable()
    init: InitTable = InitTable()
    schedule: ScheduleTable = ScheduleTable()
    parallel: ParallelTable = ParallelTable()

    @property
    def config(self) -> dict[str, Any]:
        """A language model's sizes. Floats are rounded to float32, as all scalars are."""
        model = find_model(self.model.name)
        keys = model.config if isinstance(model, LanguageModel) else ()
        values = ((key, getattr(self.model, key)) for key in keys)
        return {key: scalar(x) if isinstance(x, float) else x for key, x in values}

    @property
    def architecture(self) -> Model:
        return find_model(self.model.name, self.config)

    @property
    def unsplit(self) -> "Recipe":
        return replace(self, parallel=ParallelTable())

    @property
    def digest(self) -> str:
        """Covers the settings: not the name or the layout of the file, nor where inputs lie."""
        data, init = replace(self.data, path="", tokenizer=""), replace(self.init, weights="")
        settings = replace(self, name="", data=data, init=init).choices()
        return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:16]

    def to_toml(self) -> bytes:
        """Every setting that has an effect, defaults included."""
        document = msgspec.to_builtins(self)
        for table, key, _ in idle_keys(self):
            document[table].pop(key, None)
        for table in ("init", "data", "optimizer", "schedule"):
            document[table] = {k: x for k, x in document[table].items() if x not in (None, "")}
        if not self.parallel.choices():
            del document["parallel"]
        for key in ("steps", "epochs"):
            if not document[key]:
                del document[key]
        try:
            return msgspec.toml.encode(document)
        except UnicodeEncodeError:
            raise CannotJudge(
                "the path of the data or the weights is not UTF-8, so a recipe cannot hold it. "
                "Rename it, or pass a link to it."
            ) from None


_ADAM = ("beta1", "beta2", "eps")
OWN_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    "optimizer": {"sgd": ("momentum", "dampening", "nesterov"), "adam": _ADAM, "adamw": _ADAM},
    "schedule": {"constant": (), "step": ("period", "factor"), "cosine": ("period", "minimum")},
}
_OF_DATA_SETS = (
    *("eval_batch_size", "limit", "eval_limit", "tokenizer"),
    *("augment", "centre_share", "mean", "std"),
)
NAME_DATA = "name a data set with --data PATH or `data.path`"


def idle_keys(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    """The table and key of each setting that this recipe has no use for, and what it needs."""
    for table, kinds in OWN_KEYS.items():
        chosen = kinds[getattr(recipe, table).name]
        for key in dict.fromkeys(key for keys in kinds.values() for key in keys):
            if key not in chosen:
                names = " or ".join(f'"{name}"' for name, keys in kinds.items() if key in keys)
                yield table, key, f"set `{table}.name` to {names}"
    own = find_model(recipe.model.name).recipe_keys
    for model in all_models().values():
        for table, key in (x.split(".") for x in model.recipe_keys if x not in own):
            yield table, key, f'set `model.name` to "{model.name}"'
    if not recipe.schedule.warm_up_steps:
        yield "schedule", "warm_up_start", "set `schedule.warm_up_steps`"
    if not recipe.data.path:
        yield from (("data", key, NAME_DATA) for key in _OF_DATA_SETS)
    if not recipe.init.weights:
        yield "init", "new_head", "name the weights with --weights or `init.weights`"
