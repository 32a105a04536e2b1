"""No output replaces an input.

A command first names all that it may write or delete. Each input then passes through `protect`
before any work is done. Files are known by device and inode, and so under any link or spelling.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from conformance._core.errors import CannotJudge
from conformance._core.text import one_line


class Output(NamedTuple):
    flag: str
    path: Path


_existing: dict[tuple[int, int], list[Output]] = {}
"""The command's outputs that already exist, by device and inode."""


@contextmanager
def guarding(outputs: Iterable[Output]) -> Iterator[None]:
    """Register a command's outputs for `protect`, and refuse two that are the same file."""
    flags: dict[str, str] = {}
    try:
        for output in outputs:
            if (
                other := flags.setdefault(os.path.realpath(output.path), output.flag)
            ) != output.flag:
                raise CannotJudge(
                    f"{other} and {output.flag} would both write {one_line(output.path)}. "
                    "Give each a place of its own."
                )
            if identity := _identity(output.path):
                _existing.setdefault(identity, []).append(output)
        yield
    finally:
        _existing.clear()


def protect(inputs: Iterable[Path | str], unless: str = "") -> None:
    """Refuse inputs that an output would replace, except the output of the flag `unless`.

    `inputs` is not iterated if no output exists yet.
    """
    for path in inputs if _existing else ():
        identity = _identity(path)
        for flag, output in _existing.get(identity, ()) if identity else ():
            if flag != unless:
                alias = f" (as {output})" * (os.path.abspath(output) != os.path.abspath(path))
                raise CannotJudge(
                    one_line(f"{path} is an input, and {flag} would replace it{alias}. ")
                    + f"Choose another {flag}."
                )


def _identity(path: Path | str) -> tuple[int, int] | None:
    try:
        # Resolved first: `new/../x` is `x` once a command has made `new`.
        found = os.stat(os.path.realpath(path) if ".." in str(path) else path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino
