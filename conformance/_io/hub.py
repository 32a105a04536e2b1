"""Hugging Face's models: their files, from the hub or a folder, and their ``config.json``."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from conformance._core.errors import CannotJudge
from conformance._io.files import read_text
from conformance._io.guard import protect
from conformance._spec.models import all_models
from conformance._spec.models.language import LanguageModel

FILES = ("model.safetensors", "pytorch_model.bin")
CONFIG = "config.json"


def is_hub_name(weights: str) -> bool:
    """``owner/model`` or ``owner/model@revision``, unless it looks like a weights file."""
    file = weights.lower().endswith((".safetensors", ".pth", ".pt", ".pdparams", ".bin", ".tar"))
    return not file and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", weights) is not None


def download(name: str, files: Sequence[str] = FILES) -> Path:
    """The first of these files that the model has, through the hub's client and its cache."""
    from huggingface_hub import hf_hub_download

    model, _, revision = name.partition("@")
    reasons = []
    for file in files:
        try:
            return Path(hf_hub_download(model, file, revision=revision or None))
        # The client passes on the errors of whichever HTTP library it uses.
        except Exception as error:
            reasons.append(next(iter(str(error).strip().splitlines()), type(error).__name__))
    raise CannotJudge(
        f"`{name}` is no file here, and Hugging Face gave no {' or '.join(files)} for it "
        f"({reasons[0]}). Correct the name, or check the network and `hf auth login`."
    )


def file_beside(source: str, name: str) -> Path | None:
    """`source` is a model's name, its folder, or a file in that folder."""
    if is_hub_name(source):
        return download(source, [name])
    path = Path(source, name) if os.path.isdir(source) else Path(source).parent / name
    protect([path])
    return path if os.path.isfile(path) and os.path.exists(source) else None


def read_table(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(read_text(path), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise CannotJudge(f"{path} is no JSON table ({error}). Save the model again.") from None


def read_sizes(source: str, model: LanguageModel) -> dict[str, Any]:
    """By their keys in a recipe. Weights without a ``config.json`` have none."""
    if (path := file_beside(source, CONFIG)) is None:
        return {}
    config = read_table(path)
    if (kind := config.get("model_type")) != model.name:
        known = [k for k, x in all_models().items() if isinstance(x, LanguageModel)]
        fix = f"Use the recipe `{kind}`" if kind in known else f"Known are {' and '.join(known)}"
        raise CannotJudge(f"{source} is a model of the type {kind!r}, not {model.name}. {fix}.")
    # Releases differ in where they keep the rotary settings.
    for table in (x for key in ("rope_scaling", "rope_parameters") if (x := config.get(key))):
        own = table if isinstance(table, dict) else {"type": table}
        config |= {"rope_type": own.get("type", "default"), **own}
    for key, value in model.fixed.items():
        if config.get(key, value) != value:
            raise CannotJudge(
                f"{path} has `{key}` = {config[key]!r}, but the built-in {model.title} has only "
                f"{value!r}. Use a model that has that."
            )
    sizes = {k: config[x] for k, x in model.hugging_face.items() if config.get(x) is not None}
    whole = all(isinstance(x, int | float) for x in sizes.values())
    return {**(model.unsaid({**model.config, **sizes}) if whole else {}), **sizes}


def config_of(model: LanguageModel) -> dict[str, Any]:
    """What `AutoModelForCausalLM` needs to build the same model, without dropout."""
    sizes = {
        name: x
        for key, name in model.hugging_face.items()
        if (x := model.config[key]) or x is False
    }
    fixed = {key: x for key, x in model.fixed.items() if key != "rope_type"}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id"))
    return {"model_type": model.name, **model.exported, **sizes, **fixed, **tokens}
