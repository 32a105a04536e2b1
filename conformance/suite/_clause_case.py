"""Turns one clause of the adapter contract into a pytest outcome."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from conformance._engine.checker import Checker
from conformance._engine.clauses import try_clause
from conformance._io.results.result import Result
from conformance.suite._matrix import ClauseCell
from conformance.suite._options import Options
from conformance.suite._summary import conclude


@dataclass
class ClauseCase:
    cell: ClauseCell
    options: Options
    item: pytest.Item
    open_checker: Callable[[], Checker]

    def hold(self) -> None:
        __tracebackhide__ = True
        row = Result(self.cell.target.name, self.cell.clause, "contract", "")
        label = f"{row.target} / contract / {row.recipe}"

        def judge() -> str:
            kept, text = try_clause(self.open_checker(), self.cell.target, self.cell.clause)
            row.text = text.splitlines()[0]
            return "" if kept else f"{label}: {text}"

        conclude(self.item, row, label, judge, self.options)
