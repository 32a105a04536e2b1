"""``python -m benchmarks.audit.cost``: fine-tuning a language model with and without the audit."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import click

from benchmarks.audit.trial import HAS_GPU, SCRIPTS, python_of
from benchmarks.overhead.meter import measure

_MOST_CROSSING = 0.01


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--rows", default=1, show_default=True)
@click.option("--tokens", default=2048, show_default=True, help="in each row")
@click.option("--steps", default=4, show_default=True)
@click.option("--every", default=2, show_default=True)
@click.option("--bfloat16", is_flag=True, help="under autocast")
@click.option("--compiled", is_flag=True)
@click.option("--goals", is_flag=True, help="also exit with 1 if a ratio is over its goal")
def main(
    model: str, rows: int, tokens: int, steps: int, every: int, goals: bool, **flags: bool
) -> None:
    """On a CPU the two run at the same time, one thread each. The audit must conform, and leave the
    losses as they are. MODEL may also be "small" or "1B", for a Llama with random weights."""
    script = [str(SCRIPTS / "fine_tuning.py"), model, *map(str, (rows, tokens, steps))]
    script += [name for name, is_on in flags.items() if is_on]
    audit = [sys.executable, "-m", "conformance", "audit", f"--every={every}"]
    commands = [*audit, str(SCRIPTS / "crossing.py"), *script], [python_of("torch"), *script]
    is_gpu = HAS_GPU and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(1 if is_gpu else 2) as threads:
        costs = list(threads.map(lambda words: measure(words, environment), commands))
    lines = costs[0].output.splitlines()
    *counts, ours = (json.loads(x) for x in lines[: steps + 1])
    bare = json.loads(costs[1].output)
    # A GPU adds up some gradients in another order each time.
    if ours["losses"][: 1 if is_gpu else None] != bare["losses"][: 1 if is_gpu else None]:
        raise SystemExit("the audit changed the losses.")
    plain, seconds = median(bare["seconds"][1:]), ours["seconds"]
    table = {
        "the first audited step, s": (seconds[0], bare["seconds"][0], 10 if is_gpu else 3),
        "a later audited step, s": (median(seconds[every::every]), plain, 10 if is_gpu else 3),
        "peak memory, GiB": (ours["GiB"], bare["GiB"], 1.3),
    }
    if others := [x for i, x in enumerate(seconds) if i % every]:
        table["any other step, s"] = median(others), plain, 1.02
    # What the calls of a compiled graph read and write is not seen.
    for name, own in (
        (("first", counts[0]), ("later", counts[every])) if not flags["compiled"] else ()
    ):
        gibs = own["crossed"] / 2**30, own["touched"] / 2**30
        table[f"to the host in a {name} step, of all read and written, GiB"] = *gibs, _MOST_CROSSING
    click.echo("\n".join(lines[steps + 1 :]))
    click.echo("| what | audited | against | ratio | goal |\n|---|---|---|---|---|")
    for what, (own, theirs, goal) in table.items():
        click.echo(f"| {what} | {own:.3g} | {theirs:.3g} | {own / theirs:.3g} | {goal} |")
    sys.exit(goals and any(own > goal * theirs for own, theirs, goal in table.values()))


if __name__ == "__main__":
    main()
