"""Running examples on a target, and judging them under the divergence list."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from conformance._core.contract import Arrays
from conformance._core.errors import CannotJudge
from conformance._io.goldens.divergences import Divergence
from conformance._runtime.worker.service import Job
from conformance._search.client import OperatorClient
from conformance._search.example import Example
from conformance._search.excuses import CRASH, ERROR, EVERY_OPERATOR, RACE, applying, excuses
from conformance._spec.operator_spec import Case, OperatorSpec
from conformance._spec.strides import is_strided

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
    results: Arrays = field(default_factory=dict)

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
        self, worker: OperatorClient, operator: OperatorSpec, listed: Sequence[Divergence]
    ) -> None:
        self.worker, self.operator = worker, operator
        where = (worker.target.name, worker.versions, worker.settings.device)
        names = {operator.name, EVERY_OPERATOR}
        self.listed = [x for x in listed if names & set(x.operators) and x.concerns(*where)]
        self.judged = 0
        self._has_kernels: dict[str, Any] = {}
        self._ready: dict[str, Arrays] = {}
        """The results of cases that have run together, until they are asked for."""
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
        ready = self._ready.pop(repr(case), None)
        reply: Job = self._ask(example) if ready is None else {"result": ready}
        if "died" in reply and (races := [x.name for x in entries if RACE in x.excuses]):
            for _ in range(_RETRIES):
                reply = self._ask(example) if "died" in reply else reply
            self.excused.update(races if "died" not in reply else ())
        if "refused" in reply:
            raise CannotJudge(reply["refused"])
        if "unavailable" in reply:
            return TrialOutcome(lack=reply["unavailable"], blamed=tuple(reply["options"]))
        if (found := reply.get("result")) is None:
            return TrialOutcome(self._unexcused(_failure(reply), entries))
        self.judged += 1
        conventions = tuple(entry.name for entry in entries if not entry.excuses)
        expected = partial(example.expected, device=self.worker.settings.device)
        faults = example.faults(expected(conventions), found, bool(conventions))
        faults = self._unexcused(faults, entries)
        # A convention that a build has dropped is no fault.
        if (
            faults
            and conventions
            and not self._unexcused(example.faults(expected(), found), entries)
        ):
            return TrialOutcome(judged=True)
        return TrialOutcome(faults, judged=True, conventions=conventions, results=found)

    def lack(self, case: Case) -> TrialOutcome | None:
        """If that is known without running it in the target's own mode."""
        reply = self._known_lack(case)
        return (
            TrialOutcome(lack=reply["unavailable"], blamed=tuple(reply["options"]))
            if reply
            else None
        )

    def run_together(self, cases: list[list[Case]]) -> None:
        """Each list differs only in its values. If the graph fails, its halves are tried."""
        worker, firsts = self.worker, [Example(self.operator, own[0]) for own in cases]
        calls = [x.call(worker.target.spec.mode, worker.settings.device) for x in firsts]
        for turn in range(max(map(len, cases)) if cases[1:] else 0):
            now = [own[min(turn, len(own) - 1)] for own in cases]
            inputs = [Example(self.operator, case).inputs for case in now]
            if (found := worker.ask(calls, inputs).get("result")) is None:
                worker.close()
                self.run_together(cases[: len(cases) // 2])
                self.run_together(cases[len(cases) // 2 :])
                return
            self._ready.update(zip(map(repr, now), found, strict=True))

    def cause(self, case: Case, outcome: TrialOutcome) -> str:
        example = Example(self.operator, case)
        expected = example.expected(outcome.conventions, self.worker.settings.device)
        wrong = {key: x for key, x in expected.items() if key in outcome.faults}
        return example.cause(wrong, outcome.results)

    def _ask(self, example: Example) -> Job:
        worker = self.worker
        call = example.call(worker.target.spec.mode, worker.settings.device)
        if call != self._has_kernels:
            if lack := self._known_lack(example.case):
                return lack
            self._has_kernels = call
        reply = worker.ask(call, example.inputs)
        # A graph that failed half built can spoil the next ones.
        half_built = (
            worker.target.spec.static and "result" not in reply and not reply.get("options")
        )
        if half_built or ("raised" in reply and self._is_spoilt()):
            worker.close()
        return reply

    def _is_spoilt(self) -> bool:
        """After some errors a GPU fails every call, which must not count against later examples."""
        worker, plain = self.worker, Example(self.operator, self.operator.simplest)
        call = plain.call(worker.target.spec.mode, worker.settings.device)
        return "raised" in worker.ask(call, plain.inputs)

    def _known_lack(self, case: Case) -> Job:
        if is_strided(case) and "strides" not in self.worker.target.adapter.axes:
            return {"unavailable": "strides", "options": ["strides"]}
        return self._missing_kernel(case) if case.dtype.endswith("16") else {}

    def _missing_kernel(self, case: Case) -> dict[str, Any]:
        """A graph that needs one may abort, where the eager mode says what it lacks."""
        if not (eager := self.worker.target.dynamic):
            return {}
        probe = Example(self.operator, case)
        call = probe.call(eager.spec.mode, self.worker.settings.device)
        reply = self.worker.ask(call, probe.inputs)
        plainer = case.but(**{x: self.operator.simplest[x] for x in reply.get("options", ())})
        if plainer != case and self.operator.allows(plainer):
            return self._missing_kernel(plainer)
        return reply if "unavailable" in reply and not reply["options"] else {}

    def _unexcused(self, faults: dict[str, str], entries: list[Divergence]) -> dict[str, str]:
        reasons = {
            k: [x.name for x in entries if excuses(x, k, text)] for k, text in faults.items()
        }
        self.excused.update({name for names in reasons.values() for name in names})
        return {name: text for name, text in faults.items() if not reasons[name]}


def _failure(reply: dict[str, Any]) -> dict[str, str]:
    if "raised" in reply:
        return {ERROR: _COLOUR.sub("", reply["raised"])}
    last_words = [line for line in reply["log"] if "Check failed" in line or line[:2] == "F2"]
    ending = " ".join([f"the worker {reply['died']}", *last_words[-1:]])
    return {CRASH: "\n".join([ending, *reply["log"]])}
