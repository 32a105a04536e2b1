"""A package's releases as candidates, each in an environment that is kept."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from conformance._bisect.check import Check
from conformance._bisect.environments import Layer, describe
from conformance._bisect.processes import Runner
from conformance._bisect.search import Trial, chain
from conformance._core.errors import CannotJudge
from conformance._core.text import some
from conformance._io.cache import cache_folder
from conformance._io.files import locked

_INSTALLED = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"


class Releases:
    def __init__(self, runner: Runner, check: Check, package: str, extras: Sequence[str]) -> None:
        try:
            self._package = canonicalize_name(package, validate=True)
        except InvalidName:
            raise CannotJudge(f"--releases {package}: give only the package's name.") from None
        self._runner, self._check, self._extras = runner, check, extras
        self._base = describe(runner, check.python)
        key = repr((self._base.path, self._base.version, sorted(extras))).encode()
        self.folder = (
            cache_folder("releases") / f"{self._package}-{hashlib.sha256(key).hexdigest()[:8]}"
        )

    def history(self, good: str, bad: str, scratch: Path) -> tuple[str, dict[str, list[str]]]:
        ends = [_version(good), _version(bad)]
        if ends[0] >= ends[1]:
            raise CannotJudge(f"{good} is not before {bad}. Put the older first, also for a fix.")
        words = [Layer(self._runner, self._base, scratch / "index").pip, "index", "versions"]
        words += [self._package, *(["--pre"] if any(x.is_prerelease for x in ends) else [])]
        listing = self._runner.require(f"listing the releases of {self._package}", words)
        listed = "".join(re.findall("Available versions: (.*)", listing))
        releases = sorted(map(Version, listed.split(", ")))
        # As for pip, 2.9.1 names 2.9.1+cpu too.
        found = [[x for x in releases if end in (x, Version(x.public))] for end in ends]
        for end in (x for x, own in zip(ends, found, strict=True) if not own):
            raise CannotJudge(
                f"the index has no {self._package} {end} for this Python and platform. "
                f"It has {some(map(str, reversed(releases)), 20)}."
            )
        names = [str(x) for x in releases if found[0][-1] <= x <= found[1][-1]]
        return names[0], chain(names)

    def describe(self, release: str) -> str:
        return f"{self._package} {release}"

    def judge(self, release: str) -> Trial:
        with locked(folder := self.folder / release):
            # pip would take a package that it had half installed for whole.
            if (unfinished := folder / "installing").exists():
                shutil.rmtree(folder / "lib", ignore_errors=True)
            unfinished.touch()
            layer = Layer(self._runner, self._base, folder)
            # Each time, since the user's environment may have changed.
            wanted = ["--no-user", "--", f"{self._package}=={release}", *self._extras]
            if (ended := self._runner.run("installing", [layer.pip, "install", *wanted])).status:
                return Trial("skipped", f"it does not install:\n{ended.tail}")
            unfinished.unlink()
            asked = [layer.python, "-c", _INSTALLED, self._package]
            if (found := self._runner.run("installing", asked, folder).tail) != release:
                return Trial("skipped", f"another version hides it. Check PYTHONPATH:\n{found}")
        return self._check.judge(self._runner, layer.python)


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise CannotJudge(f"{text} is not a version. Write the range as 2.6.2..3.3.1.") from None
