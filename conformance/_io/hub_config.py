"""Reading a Hugging Face ``config.json`` as Transformers does, or refusing it."""

import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance._core.errors import CannotJudge
from conformance._core.text import one_line
from conformance._io.hub import CONFIG, file_beside, read_table
from conformance._spec.models import all_models
from conformance._spec.models.config_keys import (
    FIXED_FOR_ALL,
    HARMLESS_FOR_ALL,
    OFF,
    UNSET,
    Choices,
    Config,
)
from conformance._spec.models.language import LanguageModel
from conformance._spec.models.model import Model

_ROTARY_TABLES = ("rope_scaling", "rope_parameters")
"""The first that is not empty counts, and nothing of the other."""
_PLAIN_ROTARY: Choices = {"rope_type": ("default",), "partial_rotary_factor": (1, None)}
_MODEL_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")

_RESNET: Choices = {
    "hidden_act": ("relu",),
    "downsample_in_first_stage": OFF,
    "downsample_in_bottleneck": OFF,
}
"""Those of Transformers' settings that change no tensor's name or shape."""
_TIMM_RESNET = r"((tv|ssl|swsl)_)?resnet50(\..*)?|gluon_resnet50_v1b"
_TIMM_HARMLESS = ("num_classes", "zero_init_last")


def read_sizes(source: str, model: LanguageModel) -> dict[str, Any]:
    """By their keys in a recipe. Weights without a ``config.json`` have none."""
    if (path := file_beside(source, CONFIG)) is None:
        return {}
    config, keys = read_table(path), model.hugging_face
    if (kind := config.get("model_type")) != model.name:
        known = [k for k, x in all_models().items() if isinstance(x, LanguageModel)]
        fix = f"Use the recipe `{kind}`" if kind in known else f"Known are {' and '.join(known)}"
        raise CannotJudge(f"{source} is a model of the type {kind!r}, not {model.name}. {fix}.")
    _refuse_custom_code(path, config, model)
    _require(path, config, {**FIXED_FOR_ALL, **keys.fixed}, model)
    config |= {name: config[alias] for name, alias in keys.aliases.items() if alias in config}
    if "rotary_base" in keys.sizes:
        config |= _rotary_base(path, config, model)
    sizes = {}
    for key, (name, default) in keys.sizes.items():
        value = config.get(name, default)
        if isinstance(value, int | float):
            sizes[key] = value
        elif value is not None or default is not None:
            kind = "true or false" if isinstance(default, bool) else "a number"
            raise CannotJudge(
                f"{path} has `{name}` = {reprlib.repr(value)}, but `model.{key}` is {kind}. "
                "Correct the file."
            )
    if "padding_index" in sizes:
        sizes["padding_index"] = _padding_row(path, sizes["padding_index"], sizes["vocabulary"])
    return {**keys.derived(sizes), **sizes}


def config_notes(source: str, model: Model) -> list[str]:
    """What a language model's ``config.json`` says that training leaves out."""
    if not source or not isinstance(model, LanguageModel):
        return []
    if (path := file_beside(source, CONFIG)) is None:
        return []
    config, notes = read_table(path), []
    rates = {key: config.get(key, x) for key, x in model.hugging_face.dropouts.items()}
    if dropouts := [f"`{key}` = {reprlib.repr(rate)}" for key, rate in rates.items() if rate]:
        notes.append(f"training without the dropout of {CONFIG} ({', '.join(dropouts)})")
    known = known_keys(model)
    # Transformers keeps its own records under names with an underscore.
    if unknown := [f"`{k}`" for k, x in config.items() if x and k not in known and k[:1] != "_"]:
        names = one_line(", ".join(unknown))
        notes.append(f"ignoring {names} in {CONFIG}, as {model.hugging_face.architecture} does")
    return notes


def known_keys(model: LanguageModel) -> set[str]:
    """Those that are followed, refused or known to be harmless."""
    keys = model.hugging_face
    known = {"auto_map", *FIXED_FOR_ALL, *HARMLESS_FOR_ALL, *keys.fixed, *keys.dropouts}
    known |= {*keys.harmless, *keys.aliases.values(), *(name for name, _ in keys.sizes.values())}
    if "rotary_base" in keys.sizes:
        known |= {*_ROTARY_TABLES, *_PLAIN_ROTARY}
    return known


def check_resnet(path: Path, model: Model) -> None:
    """Refuse Transformers' and timm's variants that have the very tensors of ResNet-50 v1.5."""
    config = read_table(path)
    if config.get("model_type") == "resnet":
        _refuse_custom_code(path, config, model)
        _require(path, config, {"quantization_config": UNSET, **_RESNET}, model)
    elif "architecture" in config and "pretrained_cfg" in config:
        if not re.fullmatch(_TIMM_RESNET, str(config["architecture"])):
            _require(path, config, {"architecture": ("resnet50",)}, model)
        arguments = config.get("model_args")
        if not isinstance(arguments, dict) or set(arguments).difference(_TIMM_HARMLESS):
            _require(path, config, {"model_args": UNSET}, model)


def _require(place: Path | str, config: Config, choices: Choices, model: Model) -> None:
    for key, allowed in choices.items():
        if key in config and config[key] not in allowed:
            has = "no such setting" if allowed[0] is None else f"only {allowed[0]!r}"
            raise CannotJudge(
                f"{place} has `{key}` = {reprlib.repr(config[key])}, but the built-in "
                f"{model.title} has {has}. Use another model, or check a script that trains this "
                "one with `conformance audit`."
            )


def _refuse_custom_code(path: Path, config: Config, model: Model) -> None:
    """The model's own classes may read any key. Its own tokenizer class does no harm."""
    classes = config.get("auto_map")
    if not isinstance(classes, Mapping) or any(name in classes for name in _MODEL_CLASSES):
        _require(path, config, {"auto_map": UNSET}, model)


def _rotary_base(path: Path, config: Config, model: Model) -> dict[str, Any]:
    """``rope_theta``, if the rotary table has it: that replaces the one beside the table."""
    _require(path, config, _PLAIN_ROTARY, model)
    name = next((name for name in _ROTARY_TABLES if config.get(name)), None)
    if name is None:
        return {}
    table = config[name]
    # It may hold a table for each type of layer.
    if not isinstance(table, dict) or any(isinstance(x, dict) for x in table.values()):
        _require(path, config, {name: UNSET}, model)
    # `type` is the older spelling, and releases differ in which of the two wins.
    for settings in (table, {"rope_type": table.get("type", "default")}):
        _require(f"`{name}` in {path}", settings, _PLAIN_ROTARY, model)
    return {key: x for key, x in table.items() if key == "rope_theta"}


def _padding_row(path: Path, token: float, vocabulary: float) -> float:
    """A negative token counts from the end, as in the first conversions of Llama."""
    if not -vocabulary <= token < vocabulary:
        raise CannotJudge(
            f"{path} has `pad_token_id` = {token}, but only {vocabulary} tokens. Correct it."
        )
    return token + vocabulary if token < 0 else token
