"""``conformance doctor``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from conformance._cli.options import json_option, with_settings
from conformance._cli.output import print_json
from conformance._core.errors import CONFORMS, COULD_NOT_JUDGE, CannotJudge

if TYPE_CHECKING:
    from conformance._runtime.settings import Settings

_Row = tuple[dict[str, Any], str]
"""A row of the JSON document, and its text."""


@click.command()
@click.option("--quick", is_flag=True, help="only say where each framework is; import none")
@with_settings
@json_option
def doctor(settings: Settings, quick: bool, as_json: bool) -> int:
    """Say of each target whether it is usable, or how to make it so."""
    lines = list(_frameworks(settings) if quick else _targets(settings))
    rows = [row for row, _ in lines]
    if as_json:
        print_json({"frameworks": rows} if quick else {"device": settings.device, "targets": rows})
    else:
        click.echo("\n".join(text for _, text in lines))
    # The first target is the reference, which needs nothing.
    found = [x["installed"] for x in rows] if quick else [x["usable"] for x in rows[1:]]
    return CONFORMS if any(found) else COULD_NOT_JUDGE


def _frameworks(settings: Settings) -> Iterator[_Row]:
    from conformance._io.targets import all_adapters
    from conformance._runtime.probe import locate

    for adapter in all_adapters():
        row: dict[str, Any] = {"framework": adapter.name}
        try:
            folder, python = locate(adapter, settings), settings.interpreter(adapter)
        except CannotJudge as error:
            row |= {"installed": False, "reason": str(error)}
            yield row, f"{adapter.name:<9} not found  {error}"
        else:
            row |= {"installed": True, "python": python, "folder": str(folder)}
            yield row, f"{adapter.name:<9} installed  {folder}"


def _targets(settings: Settings) -> Iterator[_Row]:
    from conformance._io.targets import all_targets
    from conformance._runtime.probe import probe

    adapters = list(dict.fromkeys(target.adapter for target in all_targets()))
    answers = dict(zip(adapters, probe(adapters, settings), strict=True))
    for target in all_targets():
        adapter, found = target.adapter, answers[target.adapter][target.spec.mode]
        row: dict[str, Any] = {"target": target.name, "usable": not isinstance(found, CannotJudge)}
        if isinstance(found, CannotJudge):
            yield row | {"reason": str(found)}, f"{target.name:<17} not usable  {found}"
        else:
            python, versions = settings.interpreter(adapter), found.versions
            version = versions.get(adapter.requires) or versions.get(adapter.name, "")
            text = f"{target.name:<17} usable      {adapter.requires} {version}, {python}"
            yield row | {"python": python, "versions": versions}, text
