"""``python -m benchmarks.audit.invariants_cost``: their time in an audit, beside a bare step."""

import json
import os
import sys
from statistics import median

import click

from benchmarks.audit.trial import SCRIPTS, python_of
from benchmarks.overhead.meter import measure


@click.command()
@click.option("--model", default="small", show_default=True)
@click.option("--rows", default=2, show_default=True)
@click.option("--tokens", default=400, show_default=True, help="in each row")
def main(model: str, rows: int, tokens: int) -> None:
    """Audit three steps of a language model, whose losses must stay as they are."""
    script = [str(SCRIPTS / "fine_tuning.py"), model, str(rows), str(tokens), "3"]
    audit = [
        sys.executable,
        "-m",
        "conformance",
        "audit",
        "--every=1",
        "--python",
        python_of("torch"),
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = measure([*audit, str(SCRIPTS / "timed_invariants.py"), *script], environment).output
    ours, spent = map(json.loads, output.splitlines()[:2])
    bare = json.loads(measure([python_of("torch"), *script], environment).output)
    if ours["losses"] != bare["losses"] or "information flow" not in output:
        raise click.ClickException(f"the losses changed, or no leak was looked for:\n{output}")
    step = median(bare["seconds"])
    click.echo(f"{spent['seconds']:.2f} s in three steps: {spent['seconds'] / step:.2f} bare steps")


if __name__ == "__main__":
    main()
