"""``python -m benchmarks.audit.cost``: fine-tuning distilgpt2 with and without the audit."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import click

from benchmarks.audit.trial import SCRIPTS, python_of
from benchmarks.overhead.meter import measure


@click.command()
@click.option("--steps", default=17, show_default=True)
@click.option("--every", default=8, show_default=True)
def main(steps: int, every: int) -> None:
    """The two run at the same time, one thread each. Exit 1 if a ratio is over its limit."""
    script = [str(SCRIPTS / "fine_tuning.py"), str(steps)]
    audit = [sys.executable, "-m", "conformance", "audit", f"--every={every}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor() as threads:
        commands = [*audit, *script], [python_of("torch"), *script]
        costs = list(threads.map(lambda words: measure(words, environment), commands))
    ours, bare = (json.loads(x.output.splitlines()[0]) for x in costs)
    if ours["losses"] != bare["losses"]:
        raise SystemExit("the audit changed the losses.")
    plain = median(bare["seconds"][1:])
    rows = {
        "the first audited step": (ours["seconds"][0], plain, 10),
        "a later audited step": (median(ours["seconds"][every::every]), plain, 10),
        "any other step": (
            median(x for i, x in enumerate(ours["seconds"]) if i % every),
            plain,
            1.02,
        ),
        "peak memory, GiB": (ours["GiB"], bare["GiB"], 2),
    }
    click.echo(costs[0].output.partition("\n")[2])
    click.echo("| what | audited | bare | ratio | limit |\n|---|---|---|---|---|")
    for what, (own, theirs, limit) in rows.items():
        click.echo(f"| {what} | {own:.3g} | {theirs:.3g} | {own / theirs:.2f} | {limit} |")
    sys.exit(any(own > limit * theirs for own, theirs, limit in rows.values()))


if __name__ == "__main__":
    main()
