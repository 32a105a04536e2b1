"""Hugging Face's models: their files, from the hub or a folder, and writing their config."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from conformance._core.errors import CannotJudge
from conformance._io.files import read_text
from conformance._io.guard import protect
from conformance._spec.models.language import NO_PADDING, LanguageModel

FILES = ("model.safetensors", "pytorch_model.bin")
CONFIG = "config.json"


def is_hub_name(weights: str) -> bool:
    """``owner/model`` or ``owner/model@revision``, unless it looks like a weights file."""
    file = weights.lower().endswith((".safetensors", ".pth", ".pt", ".pdparams", ".bin", ".tar"))
    return not file and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", weights) is not None


def download(name: str, files: Sequence[str]) -> Path:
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


def config_of(model: LanguageModel) -> dict[str, Any]:
    """What `AutoModelForCausalLM` needs to build the same model, without dropout."""
    keys = model.hugging_face
    left_null = {"head_size": 0, "padding_index": NO_PADDING}
    return {
        "model_type": model.name,
        "architectures": [keys.architecture],
        **{name: 0.0 for name, default in keys.dropouts.items() if default},
        **{
            name: model.config[key]
            for key, (name, _) in keys.sizes.items()
            if model.config[key] != left_null.get(key)
        },
        **{name: spellings[0] for name, spellings in keys.fixed.items()},
        **dict.fromkeys(("bos_token_id", "eos_token_id")),
    }
