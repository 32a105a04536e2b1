"""One bisection: its trials, and what they show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from conformance._bisect.check import Check
from conformance._bisect.commits import Commits
from conformance._bisect.compiler import find_part
from conformance._bisect.processes import Runner
from conformance._bisect.releases import Releases
from conformance._bisect.search import Change, Trial, find_change, is_change
from conformance._core.text import some


@dataclass
class Conclusion:
    first: str | None
    text: str
    finding: str
    is_exact: bool
    """No candidate that could not be judged might be the first instead."""
    or_earlier: list[str] = field(default_factory=list)


class Session:
    def __init__(
        self, runner: Runner, check: Check, scratch: Path, say: Callable[[str], None]
    ) -> None:
        self._runner, self._check, self._scratch, self._say = runner, check, scratch, say
        self.trials: dict[str, Trial] = {}

    def of_releases(self, package: str, good: str, bad: str, extras: Sequence[str]) -> Conclusion:
        releases = Releases(self._runner, self._check, package, extras)
        start, parents = releases.history(good, bad, self._scratch)
        self._say(f"{len(parents)} releases after {start}; environments are in {releases.folder}")
        return self._conclude(releases, "release", start, self._search(releases, start, parents))

    def of_commits(self, good: str, bad: str, build: str | None) -> Conclusion:
        commits = Commits(self._runner, self._check, build, self._scratch)
        start, parents = commits.history(good, bad)
        self._say(f"{len(parents)} commits after {commits.describe(start)}")
        change = self._search(commits, start, parents)
        conclusion = self._conclude(commits, "commit", start, change)
        # The search took the start's ancestors to be like it, which on a branch may be false.
        if change.first and (fork := commits.fork(start, change.first)) != start:
            trial = self._try(fork, commits.describe(fork), lambda: commits.judge(fork))
            before, later = self.trials[start].word, self.trials[change.first].word
            if trial.word != "skipped" and is_change(before, trial.word, later):
                text = (
                    f"it already {trial.word} at {commits.describe(fork)}, where the two branches "
                    f"part. Bisect {fork[:12]}..{good} for the change on that one."
                )
                return Conclusion(None, text, trial.text or self.trials[start].text, False)
        return conclusion

    def of_compiler(self) -> Conclusion:
        def judge(name: str, variables: dict[str, str]) -> Trial:
            python = self._check.python
            return self._try(name, name, lambda: self._check.judge(self._runner, python, variables))

        found = find_part(self._check, judge, self._scratch)
        finding = next(iter(self.trials.values())).text
        return Conclusion(found["first"], found["text"], finding, found["is_exact"])

    def _search(
        self, source: Releases | Commits, start: str, parents: Mapping[str, Sequence[str]]
    ) -> Change:
        def judge(name: str, left: int) -> Trial:
            return self._try(
                name, f"[{left} left] {source.describe(name)}", lambda: source.judge(name)
            )

        return find_change(start, parents, judge)

    def _try(self, name: str, label: str, judge: Callable[[], Trial]) -> Trial:
        self._runner.subject = label
        self.trials[name] = trial = judge()
        why = f" ({trial.text.splitlines()[-1].strip()})" if trial.text else ""
        self._say(f"{label}: {trial.word}{why if trial.word == 'skipped' else ''}")
        return trial

    def _conclude(
        self, source: Releases | Commits, kind: str, start: str, change: Change
    ) -> Conclusion:
        before, skipped = self.trials[start], some(map(source.describe, change.skipped), 6, "; ")
        if not change.first:
            text = f"no change was found: {source.describe(start)} and the last {kind} "
            text += f"that was judged have the same verdict, {before.word}."
            text += f" These could not be judged: {skipped}" if skipped else ""
            return Conclusion(None, text, before.text, False, change.skipped)
        after = self.trials[change.first]
        state = {"conforms": "conforms", "moved": "moves the pin", "differs": "differs"}[after.word]
        text = f"the first {kind} that {state} is {source.describe(change.first)}"
        text += f", unless it is one that could not be judged: {skipped}" if skipped else ""
        finding = after.text or f"before it, {before.text}"
        return Conclusion(change.first, text, finding, not skipped, change.skipped)
