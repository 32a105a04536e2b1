"""A virtual environment on top of the user's: it has all of that one's packages, unless it
installs another version. The user's own is never changed."""

import json
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from conformance._bisect.processes import Runner

_DESCRIBE = """
import json, site, sys
folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
print(json.dumps([sys.version, sys.prefix, folders + site.getsitepackages(), sys.path[1:]]))
"""


class Interpreter(NamedTuple):
    path: str
    version: str
    prefix: str
    sites: list[str]
    """Its folders of installed packages."""
    imports_from: list[str]


def describe(runner: Runner, python: str) -> Interpreter:
    lines = runner.require(f"starting {python}", [python, "-c", _DESCRIBE]).splitlines()
    return Interpreter(python, *json.loads(lines[-1]))


class Layer:
    def __init__(self, runner: Runner, base: Interpreter, folder: Path) -> None:
        """It is made if it is not there, and keeps what is installed in it."""
        self._base, self._folder = base, folder
        self.python, self.pip = str(folder / "bin" / "python"), folder / "bin" / "pip"
        runner.require("making an environment", [base.path, "-m", "venv", "--without-pip", folder])
        pip = shlex.join([sys.executable, "-m", "pip", "--python", self.python])
        self.pip.write_text(f'#!/bin/sh\nexec {pip} "$@"\n', encoding="utf-8")
        self.pip.chmod(0o755)
        # pip reads this file, which may name the index, only from the environment that it runs in.
        (folder / "pip.conf").unlink(missing_ok=True)
        if (settings := Path(base.prefix, "pip.conf")).exists():
            (folder / "pip.conf").symlink_to(settings)
        self.prefer([])

    def prefer(self, folders: Sequence[Path]) -> None:
        """Import from these before the user's packages."""
        lines = [f"import sys; sys.path.append({str(x)!a})" for x in folders]
        lines += [f"import site; site.addsitedir({x!a})" for x in self._base.sites]
        site = next(self._folder.glob("lib/python*/site-packages"))
        # Python reads these files in the order of their names, and this must be the last.
        (site / "~conformance.pth").write_text("\n".join(lines) + "\n", encoding="ascii")

    @property
    def variables(self) -> dict[str, str]:
        """With these it is active."""
        path = os.pathsep.join([str(self._folder / "bin"), os.environ.get("PATH", os.defpath)])
        return {"PATH": path, "VIRTUAL_ENV": str(self._folder)}
