"""Running examples on a target, and judging them under the divergence list."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from conformance._core.errors import CannotJudge
from conformance._core.expectation import compare
from conformance._engine.search.client import OperatorClient
from conformance._engine.search.example import Example
from conformance._io.goldens.divergences import Divergence
from conformance._judge.divergences import CRASH, ERROR, EVERY_OPERATOR, RACE, applying, excuses
from conformance._spec.search_space import Case, SearchSpace

_TELLING = re.compile(r"Error\b|Check failed|\((Invalid|Not|Unimpl|Precond|OutOf)\w+\)")
_INCIDENTAL = re.compile(r"(?:\S*/\S+|[\d,\[\]() ])+")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_HEADLINE_CHARACTERS = 300
_RETRIES = 2


@dataclass
class TrialOutcome:
    faults: dict[str, str] = field(default_factory=dict)
    """What is wrong with each wrong result, or how the framework raised or crashed."""
    judged: bool = False
    """There were results to compare."""
    lack: str = ""
    """What the target does not offer, with the options that ask for it, if it knows them."""
    blamed: tuple[str, ...] = ()
    conventions: tuple[str, ...] = ()

    @property
    def marks(self) -> set[str]:
        """What makes two failures alike: the wrong result, or the error but for its details."""
        return {
            _INCIDENTAL.sub(" ", headline(text))[:80] if name == ERROR else name
            for name, text in self.faults.items()
        }


def headline(text: str) -> str:
    """The line of a long error that says what went wrong."""
    if text.startswith("the worker "):
        return text.splitlines()[0]
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    telling = [line for line in lines if _TELLING.search(line) and len(line.split()) > 4]
    return (telling or [" ".join(lines[:2])])[0][:_HEADLINE_CHARACTERS]


class Trials:
    def __init__(
        self, worker: OperatorClient, operator: SearchSpace, listed: Sequence[Divergence]
    ) -> None:
        self.worker, self.operator = worker, operator
        where = (worker.target.name, worker.versions, worker.settings.device)
        names = {operator.name, EVERY_OPERATOR}
        self.listed = [x for x in listed if names & set(x.operators) and x.concerns(*where)]
        self.judged = 0
        self._has_kernels: dict[str, Any] = {}
        self.excused: Counter[str] = Counter()

    def is_blocked(self, case: Case) -> bool:
        """A listed divergence says that there would be no result."""
        entries = applying(self.listed, self.operator, case)
        return any(fault in entry.excuses for entry in entries for fault in (ERROR, CRASH))

    def run(self, case: Case, *, without: Divergence | None = None) -> TrialOutcome:
        """What the list does not explain, or would not `without` one entry and all excuses."""
        entries = applying(self.listed, self.operator, case)
        if without:
            entries = [x for x in entries if x is not without and set(x.excuses) <= {RACE}]
        # It might not die at once, and spoil a later example.
        if any(CRASH in entry.excuses for entry in entries):
            return TrialOutcome()
        example = Example(self.operator, case)
        message, found = self._ask(example)
        if "died" in message and (races := [x.name for x in entries if RACE in x.excuses]):
            for _ in range(_RETRIES):
                message, found = self._ask(example) if "died" in message else (message, found)
            self.excused.update(races if "died" not in message else ())
        if "refused" in message:
            raise CannotJudge(message["refused"])
        if "unavailable" in message:
            return TrialOutcome(lack=message["unavailable"], blamed=tuple(message["options"]))
        if message:
            return TrialOutcome(self._unexcused(_failure(message), entries))
        self.judged += 1
        conventions = tuple(entry.name for entry in entries if not entry.excuses)
        expected = partial(example.expected, device=self.worker.settings.device)
        faults = self._unexcused(compare(expected(conventions), found), entries)
        # A convention that a build has dropped is no fault.
        if faults and conventions and not self._unexcused(compare(expected(), found), entries):
            return TrialOutcome(judged=True)
        return TrialOutcome(faults, judged=True, conventions=conventions)

    def _ask(self, example: Example) -> tuple[dict[str, Any], dict[str, Any]]:
        worker = self.worker
        call = example.call(worker.target.spec.mode, worker.settings.device)
        if example.case.dtype.endswith("16") and call != self._has_kernels:
            if lack := self._missing_kernel(example.case):
                return lack, {}
            self._has_kernels = call
        message, found = worker.ask(call, example.inputs)
        # A graph that failed half built can spoil the next ones.
        if worker.target.spec.static and message and not message.get("options"):
            worker.close()
        return message, found

    def _missing_kernel(self, case: Case) -> dict[str, Any]:
        """A graph that needs one may abort, where the eager mode says what it lacks."""
        if not (eager := self.worker.target.dynamic):
            return {}
        probe = Example(self.operator, case)
        call = probe.call(eager.spec.mode, self.worker.settings.device)
        message = self.worker.ask(call, probe.inputs)[0]
        plainer = case.but(**{x: self.operator.simplest[x] for x in message.get("options", ())})
        if plainer != case and self.operator.allows(plainer):
            return self._missing_kernel(plainer)
        return message if "unavailable" in message and not message["options"] else {}

    def _unexcused(self, faults: dict[str, str], entries: list[Divergence]) -> dict[str, str]:
        reasons = {
            k: [x.name for x in entries if excuses(x, k, text)] for k, text in faults.items()
        }
        self.excused.update({name for names in reasons.values() for name in names})
        return {name: text for name, text in faults.items() if not reasons[name]}


def _failure(message: dict[str, Any]) -> dict[str, str]:
    if "raised" in message:
        return {ERROR: _COLOUR.sub("", message["raised"])}
    last_words = [line for line in message["log"] if "Check failed" in line or line[:2] == "F2"]
    ending = " ".join([f"the worker {message['died']}", *last_words[-1:]])
    return {CRASH: "\n".join([ending, *message["log"]])}
