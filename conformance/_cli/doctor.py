"""``conformance doctor``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from conformance._cli.options import json_option, with_pool
from conformance._cli.output import print_json
from conformance._errors import CONFORMS, COULD_NOT_JUDGE, CannotJudge

if TYPE_CHECKING:
    from conformance._workers.pool import Pool


@click.command()
@with_pool
@json_option
def doctor(pool: Pool, as_json: bool) -> int:
    """Say of each target whether it is usable, or how to make it so."""
    from conformance._targets import all_targets

    probes = pool.probe({target.adapter for target in all_targets()})
    rows: list[dict[str, Any]] = []
    for target in all_targets():
        found = probes[target.adapter][target.spec.mode]
        row: dict[str, Any] = {"target": target.name, "usable": not isinstance(found, CannotJudge)}
        if isinstance(found, CannotJudge):
            rows.append(row | {"reason": str(found)})
        else:
            python = pool.settings.interpreter(target.adapter)
            rows.append(row | {"python": python, "versions": found.versions})
    if as_json:
        print_json({"device": pool.settings.device, "targets": rows})
    else:
        for target, row in zip(all_targets(), rows, strict=True):
            if row["usable"]:
                name, versions = target.adapter.requires, row["versions"]
                version = versions.get(name) or versions.get(target.adapter.name, "")
                text = f"usable      {name} {version}, {row['python']}"
            else:
                text = f"not usable  {row['reason']}"
            click.echo(f"{target.name:<17} {text}")
    # The first is the reference, which needs nothing.
    return CONFORMS if any(row["usable"] for row in rows[1:]) else COULD_NOT_JUDGE
