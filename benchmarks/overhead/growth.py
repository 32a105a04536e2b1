"""Each job at ten times the steps and at ten times the parameters, against its first size."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.overhead.comparisons import COMMAND, Row
from benchmarks.overhead.meter import Cost, measure

_SIZED = Path(__file__).with_name("sized.py")
_STEPS, _DEPTH, _TIMES = 3, 4, 10
_RECIPE = """\
steps = {steps}
model = {{name = "gpt2", blocks = {depth}, width = 128, inner_width = 512}}
data = {{batch_size = 4, sequence_length = 16}}
optimizer = {{name = "adam", learning_rate = 1e-4, eps = 1e-6}}
"""


def growth(flags: Sequence[str], python: str, scratch: Path) -> Iterator[Row]:
    """`python` has PyTorch."""

    def suite(steps: int, depth: int) -> Cost:
        recipe = scratch / f"sized-{steps}-{depth}.toml"
        recipe.write_text(_RECIPE.format(steps=steps, depth=depth), encoding="utf-8")
        words = [*COMMAND, "test", f"--recipe={recipe}", f"--golden-dir={scratch}", *flags]
        measure([*words, "-m", "reference", "--update-golden"])
        return measure([*words, "-m", "torch_dynamic"])

    def port(steps: int, depth: int) -> Cost:
        words = ["diagnose", "smoke", f"--steps={steps}", "--classes=512", "--lr=1e-4", *flags]
        words += ["--target=torch_dynamic", f"--model={_SIZED}:model"]
        words += ["--against=torch_dynamic", f"--against-model={_SIZED}:model"]
        return measure([*COMMAND, *words], os.environ | {"DEPTH": str(depth)})

    def audit(steps: int, depth: int) -> Cost:
        words = ["audit", f"--steps={steps}", f"--python={python}", str(_SIZED)]
        own = {"DEPTH": str(depth), "OMP_NUM_THREADS": "1"}
        return measure([*COMMAND, *words], os.environ | own)

    for label, job in {"the suite": suite, "a port check": port, "an audit": audit}.items():
        yield from _rows(label, job)


def _rows(label: str, job: Callable[[int, int], Cost]) -> Iterator[Row]:
    first = job(_STEPS, _DEPTH)
    sizes = {"steps": (_TIMES * _STEPS, _DEPTH), "parameters": (_STEPS, _TIMES * _DEPTH)}
    for what, size in sizes.items():
        cost, text = job(*size), f"{label} at ten times the {what}"
        yield Row(f"{text}, time", cost.seconds, first.seconds, _TIMES)
        memory = cost.largest_bytes / 2**20, first.largest_bytes / 2**20
        yield Row(f"{text}, largest process", *memory, _TIMES, "MiB")
