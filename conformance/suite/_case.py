"""Turns a check's verdict, or a clause of the adapter contract, into a pytest outcome."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from conformance._core.axes import MIXED, as_platform, describe_axes
from conformance._core.verdict import Verdict
from conformance._io.recipes import Recipe
from conformance._io.results.result import Result
from conformance._io.targets import KnownTarget
from conformance._report.build import fill
from conformance._report.messages import describe_failure
from conformance._training.checker import Checker
from conformance._training.clauses import try_clause
from conformance.suite._matrix import Cell, NamedCell
from conformance.suite._options import Options
from conformance.suite._summary import conclude


@dataclass
class TrainingCase:
    cell: Cell
    options: Options
    item: pytest.Item
    open_checker: Callable[[], Checker]
    reference_selected: bool

    @property
    def target(self) -> KnownTarget:
        return self.cell.target

    @property
    def recipe(self) -> Recipe:
        return self.cell.recipe

    @property
    def dtype(self) -> str:
        return self.cell.dtype

    def hold(self, check: Callable[[Checker], Verdict]) -> None:
        """Pass only if the check reaches a verdict, and the verdict conforms."""
        __tracebackhide__ = True
        row = Result(self.target.name, self.recipe.name, self.cell.check, self.dtype)
        split, last = self.recipe.parallel, self.options.settings.channels_last
        row.axes = describe_axes(as_platform(split.ranks, split.accumulation, last))
        label = f"{row.target} / {row.recipe} / {row.setting}"
        conclude(self.item, row, label, lambda: self._judge(check, row), self.options)

    def _judge(self, check: Callable[[Checker], Verdict], row: Result) -> str:
        checker = self.open_checker()
        if self.options.update:
            self.options.settings.interpreter(self.target.adapter)
            row.update = checker.store.update_golden(
                self.recipe, self.reference_selected, self.options.precisions
            )
        verdict = check(checker)
        info = checker.run(self.target, self.recipe, self.dtype).info
        fill(row, verdict, info, self._this_test())
        framework = self.target.adapter.name
        row.ran_as = f"{framework} {info.versions[framework]} on {info.device}: {info.evidence}"
        if not verdict.conforms:
            return describe_failure(verdict, self._again())
        row.notices = verdict.notices
        return ""

    def _this_test(self) -> str:
        words = ["--recipe", self.options.recipes[self.recipe], "-k", self.cell.check]
        words += [
            "-m",
            " and ".join(x for x in self.cell.markers if x in (self.target.name, "slow")),
        ]
        return f"conformance test {shlex.join(words)} {self._flags}".strip()

    def _again(self) -> str:
        recipe = shlex.quote(self.options.recipes[self.recipe])
        command = f"conformance diagnose {recipe} --target {self.target.name}"
        return f"{command} {self._flags}".strip()

    @property
    def _flags(self) -> str:
        return f"--precision {self.dtype} " * (self.dtype in MIXED) + self.options.flags


@dataclass
class ClauseCase:
    cell: NamedCell
    options: Options
    item: pytest.Item
    open_checker: Callable[[], Checker]

    def hold(self) -> None:
        __tracebackhide__ = True
        row = Result(self.cell.target.name, self.cell.name, "contract", "")
        label = f"{row.target} / contract / {row.recipe}"

        def judge() -> str:
            kept, text = try_clause(self.open_checker(), self.cell.target, self.cell.name)
            row.text = text.splitlines()[0]
            return "" if kept else f"{label}: {text}"

        conclude(self.item, row, label, judge, self.options)
