"""Recipes: what to train, in TOML, free of any framework."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance._core.errors import CannotJudge
from conformance._core.text import one_line, suggest
from conformance._io.files import read_document
from conformance._io.flags import RECIPE_FLAGS, flag_words
from conformance._io.guard import protect
from conformance._io.hub import is_hub_name
from conformance._io.hub_config import read_sizes
from conformance._io.recipes.rules import PATH_KEYS, problems
from conformance._io.recipes.schema import FORMAT, Recipe
from conformance._io.toml import convert_table
from conformance._spec.models import all_models
from conformance._spec.models.language import LanguageModel

__all__ = ["BUILT_IN", "FOR_DATA", "LONG", "Recipe", "load_recipe"]

LONG = ("standard", "classic")
BUILT_IN = ("smoke", *LONG, "gpt2", "llama")
"""On built-in data, with shipped goldens."""
FOR_DATA = ("cifar10", "imagenette", "imagenet")
_MOST_NAME_BYTES = 200


def load_recipe(source: str, flags: Mapping[str, Any] | None = None) -> Recipe:
    """Read a built-in recipe by name, or a TOML file by path. `flags` replace its keys."""
    names, flags = [*BUILT_IN, *FOR_DATA], flags or {}
    path = Path(__file__).with_name(f"{source}.toml") if source in names else Path(source)
    if not source.strip():
        raise CannotJudge(f"the recipe's name is empty. Name a file, or one of {', '.join(names)}.")
    if not path.exists():
        hint = suggest(source, names)
        raise CannotJudge(f"the recipe `{source}` is neither a file nor built in. {hint}")
    label = f"{source} with {shlex.join(flag_words(flags))}" if flags else source
    protect([path])
    document = read_document(path, FORMAT, "Correct the file.", toml=True)
    _anchor_paths(document, path.parent)
    _apply(document, flags)
    _anchor_paths(document, Path.cwd())
    _fill_sizes(document)
    name = document.get("name") or _folder_name(path.stem)
    recipe = convert_table(label, document | {"name": name}, Recipe)
    if recipe.name != _folder_name(recipe.name):
        raise CannotJudge(
            f"{path}: the name {recipe.name!r} cannot name a golden's folder. Set `name` to at "
            f"most {_MOST_NAME_BYTES} bytes, without slashes, control characters or a leading dot."
        )
    if problem := next(problems(recipe, document), None):
        raise CannotJudge(f"{label}: {problem}")
    return recipe


def _folder_name(name: str) -> str:
    """The nearest name that is safe as a folder's and in a report."""
    plain = "".join(x if one_line(x) == x and x not in "/\\" else "_" for x in name)
    return re.sub(r"^\.", "_", plain).encode()[:_MOST_NAME_BYTES].decode(errors="ignore")


def _apply(document: dict[str, Any], flags: Mapping[str, Any]) -> None:
    if {"steps", "epochs"} & set(flags):
        document.pop("steps", None)
        document.pop("epochs", None)
    for name, value in flags.items():
        table, _, key = RECIPE_FLAGS[name].key.rpartition(".")
        if isinstance(own := document.setdefault(table, {}) if table else document, dict):
            own[key] = value


def _anchor_paths(document: dict[str, Any], folder: Path) -> None:
    for table, key in PATH_KEYS:
        own = document.get(table)
        if isinstance(own, dict) and isinstance(given := own.get(key), str) and given.strip():
            path = os.path.abspath(folder / os.path.expanduser(given))
            if key == "path" or os.path.exists(path) or not is_hub_name(given):
                own[key] = path


def _fill_sizes(document: dict[str, Any]) -> None:
    """Those that a language model's recipe leaves out are its weights', or else the defaults."""
    table, init = document.get("model"), document.get("init")
    if isinstance(table, dict) and isinstance(
        model := all_models().get(str(table.get("name"))), LanguageModel
    ):
        weights = init.get("weights") if isinstance(init, dict) else None
        theirs = read_sizes(weights, model) if isinstance(weights, str) and weights.strip() else {}
        document["model"] = {**model.config, **theirs, **table}
