"""``conformance test``."""

import sys

import click

from conformance._core.errors import CONFORMS, COULD_NOT_JUDGE, DIFFERS
from conformance._core.locations import PACKAGE


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED)
def test(pytest_arguments: tuple[str, ...]) -> int:
    """Run the suite from any folder. Takes pytest's arguments."""
    import pytest

    # Neither pytest's cache nor its rewritten bytecode may land in site-packages.
    sys.dont_write_bytecode = True
    own = ["-p", "no:cacheprovider", "-c", str(PACKAGE / "suite" / "pytest.ini")]
    places = [f"--rootdir={PACKAGE}", f"--confcutdir={PACKAGE}", str(PACKAGE / "suite")]
    status = pytest.main([*own, *places, *pytest_arguments])
    return int(status) if status in (CONFORMS, DIFFERS) else COULD_NOT_JUDGE
