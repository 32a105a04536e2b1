"""Turns the search of one operator into a pytest outcome."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from conformance._core.errors import CannotJudge, Skipped
from conformance._io.goldens.divergences import Divergence
from conformance._io.results.result import Result
from conformance._report.build import describe_environment
from conformance._runtime.progress import Progress
from conformance._runtime.worker.machine import describe_platform
from conformance._search.client import OperatorClient
from conformance._search.example import Example
from conformance._search.trial import Trials
from conformance._spec.operators import all_operators
from conformance.suite._matrix import NamedCell
from conformance.suite._options import Options
from conformance.suite._summary import conclude

if TYPE_CHECKING:
    from conformance._search.searcher import Failure, Search

_REDRAW_SECONDS = 0.25


@dataclass
class OperatorCase:
    cell: NamedCell
    options: Options
    item: pytest.Item
    open_worker: Callable[[], OperatorClient]
    read_list: Callable[[], list[Divergence]]
    progress: Progress
    _drawn: float = 0.0

    def hold(self) -> None:
        """Pass only if some examples were judged, and none is wrong."""
        __tracebackhide__ = True
        row = Result(self.cell.target.name, self.cell.name, "ops", "")
        label = f"{row.target} / {row.recipe}"
        conclude(self.item, row, label, lambda: self._judge(row), self.options)

    def _judge(self, row: Result) -> str:
        from conformance._search.messages import describe_failures, describe_search

        listed, worker, operator = (
            self.read_list(),
            self.open_worker(),
            all_operators()[self.cell.name],
        )
        framework = worker.target.adapter.name
        version = worker.versions[framework]
        device = worker.settings.device
        platform = describe_platform(device, worker.settings.threads, "")
        describe_environment(row, worker.versions, device, platform)
        row.command = self._again()
        if operator.name not in worker.operators:
            raise Skipped(f"the {framework} adapter has no entry for it.")
        search = self._search(Trials(worker, operator, listed))
        profile = self.options.profile
        row.ran_as = f"{framework} {version} on {worker.settings.device}"
        row.ran_as += f": {profile.name} search, seed {profile.seed}"
        row.figures = {"examples": str(search.examples), "seed": str(profile.seed)}
        row.text, row.divergences = describe_search(search), [x.line for x in search.shown]
        row.notices = [
            f"the listed divergence `{entry.name}` no longer shows on {row.target} {version}"
            for entry in search.gone
        ]
        if search.failures:
            failures = [
                (failure, self._write(failure, number, row.ran_as))
                for number, failure in enumerate(search.failures, 1)
            ]
            row.text = f"minimal cases: {len(failures)}; {row.text}"
            return describe_failures(row.target, operator, failures, self._again())
        if not search.examples:
            raise Skipped(f"no example could run: {row.text}")
        return ""

    def _search(self, trials: Trials) -> Search:
        # Hypothesis takes a while to import, and most runs select no operator test.
        from conformance._search.searcher import Searcher

        try:
            return Searcher(trials, self.options.profile, self._show).search()
        finally:
            self.progress.clear()

    def _show(self, stage: str) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self.progress.show(f"{self.cell.target.name} / {self.cell.name}: {stage}")
            self._drawn = time.monotonic()

    def _write(self, failure: Failure, number: int, ran_as: str) -> Path | str:
        from conformance._io.reproducers.folder import Reproducer

        target, example = self.cell.target, Example(all_operators()[self.cell.name], failure.case)
        device = self.options.settings.device
        reproducer = Reproducer(
            f"{self.cell.id}, {ran_as}",
            example.call(target.spec.mode, device),
            example.inputs,
            example.held_to(failure.outcome.results, failure.outcome.conventions, device),
        )
        try:
            folder = self.options.reproducers / f"{self.cell.id}-{number}"
            return reproducer.write(target.adapter, folder)
        except CannotJudge as reason:
            return f"none: {reason}"

    def _again(self) -> str:
        profile = self.options.profile
        words = ["-m", f"ops and {self.cell.target.name}", "-k", f"{self.cell.id}]"]
        words += ["--ops-profile", profile.name, "--ops-seed", str(profile.seed)]
        words += ["--ops-seconds", f"{profile.seconds:g}"] if profile.seconds else []
        return f"conformance test {shlex.join(words)} {self.options.flags}".strip()
