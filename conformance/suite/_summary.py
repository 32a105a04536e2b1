"""The closing summary, the reports and the exit status. Results travel with test reports."""

import shlex
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

import pytest

from conformance._core.axes import with_axes
from conformance._core.errors import CONFORMS, COULD_NOT_JUDGE, CannotJudge, Skipped
from conformance._core.masking import mask_secrets
from conformance._core.text import one_line, printable
from conformance._core.verdict import Word
from conformance._io.results.result import (
    PROPERTY,
    Result,
    broken_suite,
    decode,
    distinct,
    nothing_judged,
    overall_status,
    overall_word,
)
from conformance._report.coverage import describe_results
from conformance._report.junit import properties
from conformance._training.checks.envelope import TOO_NOISY
from conformance.suite._options import Options

_COLOURS = {"ok": "green", "skipped": "yellow", "inconclusive": "yellow"}


def conclude(
    item: pytest.Item, row: Result, label: str, judge: Callable[[], str], options: Options
) -> None:
    """`judge` fills in the row, and returns the message of a difference or a doubt, or nothing."""
    __tracebackhide__ = True
    message = ""
    try:
        message = judge()
        if not message and options.strict_divergences and row.notices:
            row.text = row.notices[0]
            message = f"{row.text}. Narrow or remove it in divergences.toml."
        if row.status != "inconclusive":
            row.status = "differs" if message else "ok"
    except Skipped as reason:
        row.status, row.text = "skipped", str(reason)
    except CannotJudge as error:
        row.status, row.text = "error", str(error).splitlines()[0]
        message = f"{label}: could not judge: {error}"
    row.message = message = printable(message)
    row.text = printable(row.text)
    item.user_properties += properties(row)
    if row.status == "skipped":
        pytest.skip(row.text)
    if row.status == "inconclusive" and options.allow_inconclusive:
        pytest.skip(f"inconclusive: {row.text}")
    if row.status != "ok":
        pytest.fail(message, pytrace=False)


class Summary:
    """A pytest plugin. Under pytest-xdist it lives in the controller."""

    def __init__(self, options: Options) -> None:
        self._updating, self._notes, self._outputs = options.update, options.notes, options.outputs
        self._allow_inconclusive = options.allow_inconclusive
        self._word: Word = "inconclusive"
        self._written: list[str] = []
        self._rows: list[Result] = []
        self._nothing_judged = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            found = (str(value) for name, value in report.user_properties if name == PROPERTY)
            self._rows += (row for text in found for row in decode(text, Path(report.nodeid)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config, finished = session.config, (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if config.option.collectonly:
            return
        rows = list(self._rows)
        if session.exitstatus in finished:
            self._nothing_judged = nothing_judged(rows, self._updating)
            if overall_status(rows, self._updating, self._allow_inconclusive) == COULD_NOT_JUDGE:
                session.exitstatus = COULD_NOT_JUDGE
        # A report must not read as a pass if the run was cut short, or a test broke.
        if session.exitstatus != CONFORMS and overall_status(rows) == CONFORMS:
            text = f"it ended with status {int(session.exitstatus)}: see its output"
            rows.append(broken_suite(text))
        self._word = overall_word(rows, self._updating)
        try:
            self._outputs.write(rows, _command(config))
            self._written = list(map(str, self._outputs.paths))
        except CannotJudge as error:
            self._written = [str(error)]
            session.exitstatus = session.exitstatus or COULD_NOT_JUDGE

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._rows:
            return

        def write(line: str, **markup: bool) -> None:
            terminalreporter.write_line(one_line(line), **markup)

        terminalreporter.section("conformance")
        rows = sorted(self._rows, key=lambda x: x.rank)
        for target, grouped in groupby(rows, key=lambda row: row.target):
            group = list(grouped)
            if {(row.status, row.text) for row in group} == {("skipped", group[0].text)}:
                write(f"{target}: skipped: {group[0].text}", yellow=True)
                continue
            ran_as = next((f"  ({row.ran_as})" for row in group if row.ran_as), "")
            write(with_axes(target, *distinct([x.axes] for x in group)) + ran_as, bold=True)
            for row in group:
                cell = f"{row.recipe:<9} {row.check:<9} {row.dtype:<8}" if row.dtype else row.recipe
                colour = {_COLOURS.get(row.status, "red"): True}
                write(f"  {cell:<28} {row.status:<7} {_shortly(row)}", **colour)
            if any(row.coverage for row in group) and overall_word(group) != "differs":
                for line in describe_results(group):
                    write(f"  {line}")
        for label, texts in (
            ("data", self._notes),
            ("known divergence", distinct(row.divergences for row in rows)),
            ("notice", distinct(row.notices for row in rows)),
            ("golden", distinct([row.update] for row in rows)),
            ("report", self._written),
        ):
            for text in texts:
                write(f"{label}: {text}")
        if self._nothing_judged:
            write("No target was judged. `conformance doctor` says what each needs.", red=True)
        write(f"verdict: {self._word}", bold=True)


def _shortly(row: Result) -> str:
    """Where a check is blunt does not matter if another is sharp, so only reports say it."""
    return row.text.partition(f"; {TOO_NOISY}")[0]


def _command(config: pytest.Config) -> str:
    given = mask_secrets(list(map(str, config.invocation_params.args)))
    suite = str(Path(__file__).parent)
    if suite in given:
        return shlex.join(["conformance", "test", *given[given.index(suite) + 1 :]])
    return shlex.join(["pytest", *given])
