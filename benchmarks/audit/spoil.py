"""``python -m benchmarks.audit.spoil``: every result of every call, made 0.3% wrong in turn."""

import json
import sys
from collections import Counter
from typing import Any

import click

from benchmarks.audit.trial import SCRIPTS, Audit, audits

NAMES = ("large_means", "masked_rows", "long_sums", "mostly_zero", "images")
FRAMEWORKS = ("torch", "paddle", "oneflow")


def spoil(audit: Audit, framework: str, name: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The audit of the script as it is, and the outcome for each spoilt result."""
    result = audit(
        "--steps=2", SCRIPTS / "spoiling.py", SCRIPTS / "conditioned.py", framework, name
    )
    return result, [json.loads(x) for x in result["output"].splitlines() if x.startswith("{")]


def is_missed(line: dict[str, Any]) -> bool:
    """A result that is nothing but the rounding of terms that cancel has no 0.3% to be wrong by."""
    return line["verdict"] in ("conforms", "cancels") and line["unspoilt"] != "cancels"


@click.command()
@click.argument("frameworks", nargs=-1, type=click.Choice(FRAMEWORKS))
def main(frameworks: tuple[str, ...]) -> None:
    """Spoil each result whole, in one row, and in its rows' last partial block."""
    failed = False
    for framework in frameworks or FRAMEWORKS:
        total = Counter[str]()
        with audits(framework) as audit:
            for name in NAMES:
                result, lines = spoil(audit, framework, name)
                missed = list(filter(is_missed, lines))
                total.update(x["verdict"] for x in lines)
                failed |= bool(missed) or result["verdict"] != "conforms"
                click.echo(f"{framework} {name}: {result['verdict']}; {len(lines)} spoilt results")
                for x in missed:
                    click.echo(
                        f"    missed: {x['operator']}, {x['phase']}, {x['way']}, {x['error']:.2%}"
                    )
        click.echo(f"{framework}: {dict(total)}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
