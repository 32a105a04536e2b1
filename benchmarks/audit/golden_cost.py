"""``python -m benchmarks.audit.golden_cost``: an audit against a golden, beside a plain one."""

import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import click

from benchmarks.audit.trial import SCRIPTS, audits


def _seconds(*words: object) -> float:
    start, command = time.perf_counter(), [sys.executable, "-m", "conformance", "audit"]
    subprocess.run([*command, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - start


@click.command()
@click.option("--tokens", default=400, show_default=True)
@click.option("--tries", default=3, show_default=True)
def main(tokens: int, tries: int) -> None:
    """Time whole commands in turn, on three steps of a Llama with 4 million parameters."""
    script = SCRIPTS / "fine_tuning.py", "small", 1, tokens, 4
    with TemporaryDirectory() as folder:
        with audits("torch", "transformers.models.llama.modeling_llama") as audit:
            stored = audit("--golden-dir", folder, "--update-golden", *script)
        if stored["statuses"] != [0]:
            raise click.ClickException(f"no golden was stored: {stored}")
        pairs = [
            (_seconds(*script), _seconds("--golden-dir", folder, *script)) for _ in range(tries)
        ]
    plain, held = map(statistics.median, zip(*pairs, strict=True))
    click.echo(f"plain {plain:.1f} s, against the golden {held:.1f} s: {held / plain:.2f} times")


if __name__ == "__main__":
    main()
