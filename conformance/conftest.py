"""Loaded only when pytest is pointed at this package, so other projects' runs are untouched."""

import pytest

from conformance._core.errors import CannotJudge
from conformance.suite._options import add_options
from conformance.suite._plugin import register


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    try:
        register(config)
    except CannotJudge as error:
        raise pytest.UsageError(str(error)) from None
