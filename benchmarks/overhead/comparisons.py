"""Each figure of the suite's, taken in turns with the bare script's."""

import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from benchmarks.overhead.meter import Cost, measure, seconds_until
from benchmarks.ports.catalogue import PORTS
from conformance._core.axes import FULL
from conformance._io.inputs import make_inputs, make_setup, make_weights, open_feed
from conformance._io.recipes import load_recipe
from conformance._io.targets import REFERENCE, KnownTarget, find_target
from conformance._runtime.settings import Settings
from conformance._training.clients import TrainingClient

COMMAND = (sys.executable, "-m", "conformance")
_PORTS = {
    "ResNet-18": {
        "model": "paddle.vision.models:resnet18",
        "against_model": "torchvision.models:resnet18",
    },
    "a small ViT": PORTS["vit"].functions,
}
_SAME_LOSS = 1e-4
"""Of the first step, which shows that both sides train the same model on the same batch."""


class Row(NamedTuple):
    what: str
    ours: float
    bare: float | None
    limit: float
    """On the ratio; without a bare figure, on ours."""
    unit: str = "s"

    @property
    def figure(self) -> float:
        return self.ours / (self.bare or 1)


class Comparisons:
    """Both sides get the same threads, and the same number of processes at once."""

    def __init__(self, settings: Settings, scratch: Path, rounds: int) -> None:
        self._settings, self._scratch, self._rounds = settings, scratch, range(rounds)
        self.flags = ["--threads", str(settings.threads)]
        self.flags += [f"--python={name}={path}" for name, path in settings.pythons.items()]

    def run(self, target: KnownTarget, recipe: str = "standard") -> Iterator[Row]:
        """Each side chooses its own threads."""
        words = ["run", recipe, "--target", target.name, "--out", str(self._scratch), "--json"]
        ours, bare = [], []
        for _ in self._rounds:
            bare.append(measure(self._bare_command(target, recipe, "float32")))
            ours.append(measure([*COMMAND, *words, *self.flags[2:]]))
        first = json.loads(ours[0].output)["runs"][0]["losses"][0]
        if not math.isclose(first, json.loads(bare[0].output)["losses"][0], rel_tol=_SAME_LOSS):
            raise SystemExit(f"the bare script does not train what {target.name} does.")
        label = f"`run {recipe}` on `{target.name}`"
        seconds = [median(x.seconds for x in side) for side in (ours, bare)]
        yield Row(f"{label}, time", seconds[0], seconds[1], 1.1)
        memory = [median(x.memory_bytes for x in side) / 2**20 for side in (ours, bare)]
        yield Row(f"{label}, memory", memory[0], memory[1], 1.5, "MiB")

    def suite(self, target: KnownTarget) -> Iterator[Row]:
        """A static target's tests train its dynamic mode too. The longest runs start first."""
        recipes, sides = ("classic", "standard", "smoke"), filter(None, (target, target.dynamic))
        pairs = [(side, dtype) for side in sides for dtype in FULL]
        runs = [(side, recipe, dtype) for recipe in recipes for side, dtype in pairs]
        for recipe in recipes:
            self._inputs(recipe)
        start = time.perf_counter()
        with ThreadPoolExecutor(self._settings.workers) as threads:
            list(threads.map(lambda run: self._bare(*run), runs))
        bare = time.perf_counter() - start
        chosen = ["-m", target.name, "-k", " or ".join(recipes)]
        ours = measure([*COMMAND, "test", *chosen, *self.flags])
        yield Row(f"`pytest conformance -m {target.name}` on ResNet-50", ours.seconds, bare, 1.25)

    def first_verdict(self) -> Iterator[Row]:
        """The README's first command. Its first test is the float64 one."""
        target, ours, bare = find_target("paddle_static"), [], []
        words = [*COMMAND, "test", "-m", target.name, "-k", "smoke", "-v", *self.flags]
        for _ in self._rounds:
            bare.append(self._bare(target, "smoke", "float64").seconds)
            ours.append(seconds_until(words, "PASSED"))
        yield Row("the README's first verdict", median(ours), median(bare), 1.25)

    def ports(self) -> Iterator[Row]:
        """The bare sides share the cores. A check's two take turns, and choose their threads."""
        targets = find_target("paddle_dynamic"), find_target("torch_dynamic")
        words = ["diagnose", "smoke", *self.flags[2:]]
        words += [f"--target={targets[0].name}", f"--against={targets[1].name}"]
        self._inputs("smoke")  # Or both threads would make them.
        for label, functions in _PORTS.items():
            own = [f"--{name.replace('_', '-')}={x}" for name, x in functions.items()]
            sides = [
                (x, "smoke", "float32", y) for x, y in zip(targets, functions.values(), strict=True)
            ]
            ours, bare = [], []
            for _ in self._rounds:
                with ThreadPoolExecutor() as threads:
                    bare.append(max(threads.map(lambda side: self._bare(*side).seconds, sides)))
                ours.append(measure([*COMMAND, *words, *own]).seconds)
            yield Row(f"a port check of {label}", median(ours), median(bare), 3)

    def largest_worker(self) -> Iterator[Row]:
        words = ["test", "-m", "oneflow_static", "-k", "classic and replay", *self.flags]
        size = measure([*COMMAND, *words]).largest_bytes / 2**30
        yield Row("the largest worker on `oneflow_static`", size, None, 4, "GiB")

    def steps(self) -> Iterator[Row]:
        """Each side's first step is left out."""
        torch = find_target("torch_dynamic")
        bare, replay, reference = [], [], []
        for _ in self._rounds:
            bare += json.loads(self._bare(torch, "standard", "float64").output)["seconds"][1:]
            replay += self._step_seconds(torch, "float32", "step")
            reference += self._step_seconds(REFERENCE, "float64", "")
        against = "against a float64 torch step"
        yield Row(f"a replayed step of `standard`, {against}", median(replay), median(bare), 1)
        yield Row(f"a step of the reference, {against}", median(reference), median(bare), 1.5)

    def graph(self, target: KnownTarget) -> Iterator[Row]:
        """The first of each is left out: it compiles, or works out the stable state."""
        recipe, steps, checks = load_recipe("standard"), [], []
        with (
            closing(
                TrainingClient(target, recipe, "float32", self._settings, self._scratch)
            ) as client,
            open_feed(recipe) as feed,
        ):
            client.introduce()
            client.load(0, {"value": make_weights(recipe)})
            for batch in feed.training(0, len(self._rounds) + 1):
                steps.append(client.train(batch)["seconds"])
                start = time.perf_counter()
                client.check_graph((len(batch.labels),) * 2, recipe.seed, update=False)
                checks.append(time.perf_counter() - start)
        label = f"the graph check of `standard` on `{target.name}`, against one of its steps"
        yield Row(label, median(checks[1:]), median(steps[1:]), 1)

    def start_up(self) -> Iterator[Row]:
        for label, words in (("--help", []), ("doctor --quick", self.flags)):
            costs = [measure([*COMMAND, *label.split(), *words], None, (0, 2)) for _ in range(9)]
            yield Row(f"`{label}`", median(x.seconds for x in costs), None, 0.5)

    def _step_seconds(
        self, target: KnownTarget, dtype: str, replay: Literal["step", ""]
    ) -> list[float]:
        recipe = load_recipe("standard")
        with (
            closing(TrainingClient(target, recipe, dtype, self._settings, self._scratch)) as client,
            open_feed(recipe) as feed,
        ):
            client.introduce()
            client.load(0, {"value": make_weights(recipe)})
            return [client.train(x, replay)["seconds"] for x in feed.training(0, 4)][1:]

    def _bare(self, target: KnownTarget, recipe: str, dtype: str, *factory: str) -> Cost:
        variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        environment = os.environ | dict.fromkeys(variables, str(self._settings.threads))
        return measure([*self._bare_command(target, recipe, dtype), *factory], environment)

    def _bare_command(self, target: KnownTarget, recipe: str, dtype: str) -> list[str]:
        python, script = (
            self._settings.interpreter(target.adapter),
            Path(__file__).with_name("bare.py"),
        )
        return [python, str(script), target.name, dtype, self._inputs(recipe)]

    def _inputs(self, name: str) -> str:
        if not (folder := self._scratch / name).exists():
            folder.mkdir()
            recipe = load_recipe(name)
            make_inputs(recipe).save(folder)
            setup = make_setup(recipe, mode="", dtype="float32", device="cpu", threads=1)
            (folder / "setup.json").write_text(json.dumps(dataclasses.asdict(setup)))
        return str(folder)
