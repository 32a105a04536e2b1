"""Turns a check's verdict into a pytest outcome."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from conformance._checker import Checker
from conformance._judge.verdict import Verdict
from conformance._recipes import Recipe
from conformance._reports.text import describe_briefly, describe_failure
from conformance._targets import KnownTarget
from conformance._workers.pool import Request
from conformance.suite._matrix import Cell
from conformance.suite._options import Options
from conformance.suite._summary import Row, conclude


@dataclass
class Case:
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
        row = Row(self.target.name, self.recipe.name, self.cell.check, self.dtype)
        label = str(Request(self.target, self.recipe, self.dtype))
        strict = self.options.strict_divergences
        conclude(self.item, row, label, lambda: self._judge(check, row), strict)

    def _judge(self, check: Callable[[Checker], Verdict], row: Row) -> str:
        checker = self.open_checker()
        if self.options.update:
            self.options.settings.interpreter(self.target.adapter)
            row.update = checker.store.update_golden(self.recipe, self.reference_selected)
        verdict = check(checker)
        row.text, row.divergences = describe_briefly(verdict), verdict.divergences
        info = checker.run(self.target, self.recipe, self.dtype).info
        framework = self.target.adapter.name
        row.ran_as = f"{framework} {info.versions[framework]} on {info.device}: {info.evidence}"
        if not verdict.conforms:
            return describe_failure(verdict, self._again())
        row.notices = verdict.notices
        return ""

    def _again(self) -> str:
        recipe = shlex.quote(self.options.recipes[self.recipe])
        command = f"conformance diagnose {recipe} --target {self.target.name}"
        return f"{command} {self.options.flags}".strip()
