"""The closing summary and the exit status, from rows that travel with the test reports."""

from collections.abc import Callable
from itertools import groupby
from typing import Literal

import msgspec
import pytest

from conformance._errors import COULD_NOT_JUDGE, CannotJudge, Skipped
from conformance._targets import REFERENCE

PROPERTY = "conformance"
_COLOURS = {"ok": "green", "skipped": "yellow", "differs": "red", "error": "red"}
_CHECKS = ("meaning", "precision", "replay", "modes", "resume", "pin", "ops")


class Row(msgspec.Struct):
    target: str
    recipe: str
    """Or the operator."""
    check: str
    dtype: str
    status: Literal["ok", "skipped", "differs", "error"] = "error"
    text: str = ""
    ran_as: str = ""
    update: str = ""
    divergences: list[str] = []
    notices: list[str] = []

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def conclude(
    item: pytest.Item, row: Row, label: str, judge: Callable[[], str], strict: bool
) -> None:
    """`judge` fills in the row, and returns the message of a difference, or nothing."""
    __tracebackhide__ = True
    try:
        message = judge()
        if not message and strict and row.notices:
            row.text = row.notices[0]
            message = f"{row.text}. Narrow or remove it in divergences.toml."
        row.status = "differs" if message else "ok"
    except Skipped as reason:
        row.status, row.text = "skipped", str(reason)
    except CannotJudge as error:
        row.status, row.text = "error", str(error).splitlines()[0]
        message = f"{label}: could not judge: {error}"
    item.user_properties.append((PROPERTY, row.encode()))
    if row.status == "skipped":
        pytest.skip(row.text)
    if row.status != "ok":
        pytest.fail(message, pytrace=False)


class Summary:
    """A pytest plugin. Under pytest-xdist it lives in the controller."""

    def __init__(self, updating: bool, notes: list[str]) -> None:
        self._updating, self._notes = updating, notes
        self._rows: list[Row] = []
        self._nothing_judged = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            found = (str(value) for name, value in report.user_properties if name == PROPERTY)
            self._rows += (msgspec.json.decode(text, type=Row) for text in found)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        finished = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if session.config.option.collectonly or session.exitstatus not in finished:
            return
        # The reference alone does not make a run in which every framework is missing a pass.
        frameworks = [row for row in self._rows if row.target != REFERENCE.name]
        counted = frameworks if frameworks and not self._updating else self._rows
        self._nothing_judged = not any(row.status in ("ok", "differs") for row in counted)
        statuses = {row.status for row in self._rows}
        if "differs" not in statuses and (self._nothing_judged or "error" in statuses):
            session.exitstatus = COULD_NOT_JUDGE

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._rows:
            return
        write = terminalreporter.write_line
        terminalreporter.section("conformance")
        rows = sorted(self._rows, key=lambda x: (x.target, x.recipe, _CHECKS.index(x.check)))
        for target, grouped in groupby(rows, key=lambda row: row.target):
            group = list(grouped)
            if {(row.status, row.text) for row in group} == {("skipped", group[0].text)}:
                write(f"{target}: skipped: {group[0].text}", yellow=True)
                continue
            ran_as = next((f"  ({row.ran_as})" for row in group if row.ran_as), "")
            write(f"{target}{ran_as}", bold=True)
            for row in group:
                cell = f"{row.recipe:<9} {row.check:<9} {row.dtype}" if row.dtype else row.recipe
                write(f"  {cell:<27}  {row.status:<7} {row.text}", **{_COLOURS[row.status]: True})
        for label, texts in (
            ("data", self._notes),
            ("known divergence", (text for row in rows for text in row.divergences)),
            ("notice", (text for row in rows for text in row.notices)),
            ("golden", (row.update for row in rows if row.update)),
        ):
            for text in dict.fromkeys(texts):
                write(f"{label}: {text}")
        if self._nothing_judged:
            write("No target was judged. `conformance doctor` says what each needs.", red=True)
