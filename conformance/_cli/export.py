"""``conformance export``."""

import json
import os
from pathlib import Path
from typing import Any

import click

from conformance._cli.options import json_option, load_golden_part, with_recipe_flags
from conformance._cli.output import print_json
from conformance._core.errors import CONFORMS


def writes_recipe(source: str, flags: dict[str, Any], out: Path) -> bool:
    """Not if the source is that very file, with its author's comments, and says all there is."""
    return bool(flags) or os.path.realpath(source) != os.path.realpath(out / "recipe.toml")


def exported_files(source: str, flags: dict[str, Any], out: Path) -> list[Path]:
    from conformance._io import hub
    from conformance._io.recipes import load_recipe

    language = load_recipe(source, flags).config
    names = [hub.CONFIG, hub.FILES[0]] if language else ["weights.safetensors"]
    names += ["batches.safetensors", *["recipe.toml"] * writes_recipe(source, flags, out)]
    return [out / name for name in names]


@click.command()
@click.argument("source", metavar="RECIPE")
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
@with_recipe_flags
@json_option
def export(source: str, flags: dict[str, Any], out: Path, as_json: bool) -> int:
    """Write a recipe's weights, batches and settings for any trainer."""
    from safetensors.numpy import save

    from conformance._io import hub
    from conformance._io.inputs import make_inputs
    from conformance._io.ownership import OutputFolder
    from conformance._spec.models.language import LanguageModel

    recipe = load_golden_part(source, flags)
    inputs = make_inputs(recipe)
    if isinstance(model := recipe.architecture, LanguageModel):
        files = {
            out / hub.CONFIG: json.dumps(hub.config_of(model), indent=2).encode() + b"\n",
            out / hub.FILES[0]: save(inputs.weights, {"format": "pt"}),
        }
    else:
        files = {out / "weights.safetensors": save(inputs.weights)}
    files[out / "batches.safetensors"] = save(inputs.batches)
    if writes_recipe(source, flags, out):
        files[out / "recipe.toml"] = recipe.to_toml()
    OutputFolder("--out", out).write({path.name: content for path, content in files.items()})
    if as_json:
        digests = {"recipe_digest": recipe.digest, "inputs_digest": inputs.digest()}
        print_json({"recipe": recipe.name, **digests, "files": [str(path) for path in files]})
    else:
        click.echo("\n".join(f"wrote {path}" for path in files))
    return CONFORMS
