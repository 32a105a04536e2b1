"""A repository's commits as candidates, in a clone that borrows its objects and writes nothing."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from conformance._bisect.check import Check
from conformance._bisect.environments import Layer, describe
from conformance._bisect.processes import Runner
from conformance._bisect.search import Trial
from conformance._core.errors import CannotJudge

MOST_COMMITS = 20_000
_LEAD_TO_THE_CHECKOUT = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_WORD = re.compile(r"[^\s=:]+")
"""A path may be part of an argument, as in ``--model=net.py:build``."""


class Commits:
    def __init__(self, runner: Runner, check: Check, build: str | None, scratch: Path) -> None:
        self._runner, self._check, self._build = runner, check, build
        for name in _LEAD_TO_THE_CHECKOUT:
            os.environ.pop(name, None)
        here = runner.run("reading the history", ["git", "rev-parse", "--show-toplevel"])
        if here.status:
            raise CannotJudge(f"run --commits inside the repository's checkout. {here.tail}")
        self._root = Path(here.output.rstrip("\n")).resolve()
        self._tree = scratch / "tree" / self._root.name
        self._git("clone", "--quiet", "--shared", "--no-checkout", self._root, self._tree)
        self._copy_remotes()
        self._base = describe(runner, check.python)
        self._layer = Layer(runner, self._base, scratch / "environment")
        self._lent: list[Path] = []
        """The copies of the user's files, and the links to them, that the last trial had."""

    def history(self, good: str, bad: str) -> tuple[str, dict[str, list[str]]]:
        start, end = self._commit(good), self._commit(bad)
        asked = "--topo-order", "--reverse", "--parents", f"--max-count={MOST_COMMITS + 1}"
        lines = [x.split() for x in self._git("rev-list", *asked, f"{start}..{end}").splitlines()]
        if not lines:
            raise CannotJudge(f"{good} is not before {bad}. Put the older first, also for a fix.")
        if len(lines) > MOST_COMMITS:
            raise CannotJudge(f"{good}..{bad} has over {MOST_COMMITS:,} commits. Narrow it.")
        return start, {commit: parents for commit, *parents in lines}

    def fork(self, start: str, commit: str) -> str:
        """Their last common ancestor. It is `start`, unless that is on another branch."""
        return self._git("merge-base", start, commit)

    def describe(self, commit: str) -> str:
        return self._git("log", "-1", "--no-show-signature", "--format=%h %s", commit)

    def judge(self, commit: str) -> Trial:
        while self._lent:
            self._lent.pop().unlink(missing_ok=True)
        # Ignored files stay, so that a build is incremental.
        self._git("-C", self._tree, "clean", "--quiet", "--force", "-d")
        self._git("-C", self._tree, "checkout", "--quiet", "--force", "--detach", commit)
        if not (folder := self._moved(Path.cwd())).is_dir():
            return Trial("skipped", f"it has no folder {folder.relative_to(self._tree)}")
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        path = os.pathsep.join(str(self._moved(Path(x))) for x in inherited)
        variables = self._layer.variables | {"PYTHONPATH": path}
        self._layer.prefer([self._tree, *self._editable_folders()])
        if self._build:
            command = ["sh", "-c", self._build]
            built = self._runner.run("building", command, folder, {**os.environ, **variables})
            if built.status:
                return Trial("skipped", f"its build failed:\n{built.tail}")
        check = self._check
        options, script = ([self._carried(x) for x in own] for own in (check.options, check.script))
        check = replace(check, options=options, script=script)
        return check.judge(self._runner, self._layer.python, variables, folder)

    def _copy_remotes(self) -> None:
        """A submodule's address may be relative to one, and a partial clone fetches from one."""
        keys = r"^remote\..*\.(url|promisor|partialclonefilter)$"
        found = self._runner.run("cloning", ["git", "config", "--null", "--get-regexp", keys])
        # Of a remote's several addresses, git fetches from the first.
        for entry in reversed(found.output.split("\0")[:-1]):
            self._git("-C", self._tree, "config", *entry.split("\n", 1))

    def _editable_folders(self) -> Iterator[Path]:
        """Those of the checkout from which the user's interpreter imports."""
        for folder in (Path(x) for x in self._base.imports_from if x not in self._base.sites):
            if (moved := self._moved(folder)).is_relative_to(self._tree):
                yield moved

    def _carried(self, argument: str) -> str:
        """An argument, with each path in it valid in the work tree."""
        if os.path.exists(argument):
            return self._carry(argument)
        return _WORD.sub(lambda x: self._carry(x[0]) if os.path.exists(x[0]) else x[0], argument)

    def _carry(self, word: str) -> str:
        """A tracked or built file is the commit's. Any other is the user's, but a script is copied,
        or it would import its neighbours from the checkout."""
        source, moved = Path(os.path.abspath(word)), self._moved(Path(word))
        is_plain = not os.path.isabs(word) and ".." not in Path(word).parts
        if not moved.is_relative_to(self._tree):
            return str(source)
        if os.path.lexists(moved) or self._git("--literal-pathspecs", "ls-files", "--", source):
            return word if is_plain else str(moved)
        if source.suffix != ".py" and (not is_plain or "/" in word):
            return str(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        # A bare word may only happen to be a file's name, so it must stay as it is.
        (shutil.copyfile if source.suffix == ".py" else os.symlink)(source, moved)
        self._lent.append(moved)
        return word if is_plain else str(moved)

    def _moved(self, path: Path) -> Path:
        """To the work tree, if it lies in the checkout."""
        path = Path(os.path.abspath(path))
        real = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        return (
            self._tree / real.relative_to(self._root) if real.is_relative_to(self._root) else path
        )

    def _commit(self, name: str) -> str:
        asked = [
            "git",
            "rev-parse",
            "--verify",
            "--quiet",
            "--end-of-options",
            f"{name}^{{commit}}",
        ]
        if (ended := self._runner.run("reading the history", asked)).status:
            raise CannotJudge(f"there is no commit {name} in {self._root}.")
        return ended.output.strip()

    def _git(self, *words: object) -> str:
        return self._runner.require("git", ["git", *words]).rstrip("\n")
