"""What the benchmarks of steps and of subgraphs share: their settings, workers and entries."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from conformance._bench.entry import Entry, attempt
from conformance._bench.race import Effort
from conformance._checker import Checker
from conformance._recipes import Recipe
from conformance._reports.trace import Trace
from conformance._results.build import describe_environment
from conformance._results.model import Result
from conformance._targets import KnownTarget
from conformance._workers.remote import Handle


@dataclass(frozen=True, kw_only=True)
class Stand:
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

    def effort(self, warm_up: int, repeats: int) -> Effort:
        """The arguments are the defaults."""
        chosen = warm_up if self.warm_up is None else self.warm_up
        return Effort(chosen, self.repeats or repeats, self.seconds)

    def entry(self, target: KnownTarget, workload: str, setting: str, variant: str = "") -> Entry:
        name = f"{workload}, {variant}" if variant else workload
        result = Result(target.name, name, "bench", self.dtype, command=self.command)
        return Entry(workload, setting, variant, result, self.checker.pool.progress.show)

    def start(
        self, recipe: Recipe, groups: Iterable[tuple[KnownTarget, list[Entry]]], stack: ExitStack
    ) -> None:
        """A worker for each group of entries, all at once. If it does not start, they are out."""
        pool, starting = self.checker.pool, []
        for target, entries in groups:
            job = {"timer": True, "operators": target.adapter.operators}
            with attempt(*entries):
                handle = Handle(target, recipe, self.dtype, pool.settings, pool.scratch, job)
                starting.append((stack.enter_context(closing(handle)), target, entries))
        for handle, target, entries in starting:
            pool.progress.show(f"{target.name}: starting")
            with attempt(*entries):
                found = handle.introduce()
                for entry in entries:
                    entry.handle = handle
                    describe_environment(entry.result, **found)
