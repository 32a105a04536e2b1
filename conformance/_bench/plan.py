"""What the benchmarks of steps and of subgraphs share: their settings, workers and entries."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from conformance._bench.measurement import Budget, Measurement, attempt
from conformance._bench.worker.service import BenchService
from conformance._io.recipes import Recipe
from conformance._io.results.result import Result
from conformance._io.targets import KnownTarget
from conformance._io.trace import Trace
from conformance._report.build import describe_environment
from conformance._training.checker import Checker
from conformance._training.clients import TargetClient


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
    checker: Checker
    recipe: Recipe
    targets: list[KnownTarget]
    dtype: str
    command: str
    warm_up: int | None
    repeats: int | None
    seconds: float
    trace: Trace | None
    trace_every: int | None

    def budget(self, warm_up: int, repeats: int) -> Budget:
        """The arguments are the defaults."""
        chosen = warm_up if self.warm_up is None else self.warm_up
        return Budget(chosen, self.repeats or repeats, self.seconds)

    def entry(
        self, target: KnownTarget, workload: str, setting: str, variant: str = ""
    ) -> Measurement:
        name = f"{workload}, {variant}" if variant else workload
        result = Result(target.name, name, "bench", self.dtype, command=self.command)
        return Measurement(workload, setting, variant, result, self.checker.pool.progress.show)

    def start(
        self,
        recipe: Recipe,
        groups: Iterable[tuple[KnownTarget, list[Measurement]]],
        stack: ExitStack,
    ) -> None:
        """A worker for each group of entries, all at once. If it does not start, they are out."""
        pool, starting = self.checker.pool, []
        for target, entries in groups:
            given = target, recipe, self.dtype, pool.settings, pool.scratch
            with attempt(*entries):
                client = TargetClient(BenchService, *given, operators=target.adapter.operators)
                starting.append((stack.enter_context(closing(client)), target, entries))
        for client, target, entries in starting:
            pool.progress.show(f"{target.name}: starting")
            with attempt(*entries):
                found = client.introduce()
                for entry in entries:
                    entry.client = client
                    describe_environment(entry.result, **found)
