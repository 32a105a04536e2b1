"""What an audit has found and covered so far."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from conformance._audit.worker.sites import Names, Site
from conformance._core.accepting import Accepted, accept_flag, describe_accepted, describe_suspicion
from conformance._core.audit import Observed
from conformance._core.coverage import Coverage, Phase
from conformance._core.verdict import AuditFinding, Finding
from conformance._judge.tally import Tally

_MOST_FINDINGS = 50


class _Doubt(NamedTuple):
    phase: str
    how: str
    """"loose" or "unjudged"."""
    operator: str
    why: str


@dataclass
class IllConditioned:
    """The calls of one operator from one line that no evaluation in their precision gets right."""

    phase: str
    operator: str
    text: str
    calls: int = 0
    corrected: int = 0


class Ledger:
    def __init__(self, names: Names, accept: Sequence[str] = ()) -> None:
        self.names, self.step, self.accepted = names, -1, Accepted(accept)
        self.findings: list[AuditFinding] = []
        self.departures: dict[str, AuditFinding] = {}
        """By its name, the first call whose result shows a listed difference."""
        self.ill_conditioned: dict[tuple[str, str], IllConditioned] = {}
        self.notices: dict[str, None] = {}
        self.evidence: Counter[str] = Counter()
        self.work: Counter[str] = Counter()
        """By precision, the elements that calls read and wrote."""
        self.reproducer: dict[str, Any] | None = None
        """Of the first finding."""
        self._tally, self._doubts = Tally(), dict[_Doubt, None]()
        self._first_site: dict[_Doubt, str] = {}
        self._formulas: dict[Any, tuple[_Doubt, Site | None] | None] = {}
        """None for a gradient's formula that some call has proved."""
        self.waived_phases: set[str] = set()
        """Those with a call that was accepted without being judged."""
        self._waived: set[tuple[str, ...]] = set()

    def note(self, text: str) -> None:
        self.notices[text] = None

    def suspect(self, name: str, text: str, site: Site | None, where: str = "") -> None:
        """A notice of what the script may mean. One from each line is told."""
        line, is_accepted = site.source if site else "", self._is_accepted(name, site, where)
        self._waive((name, line or text), describe_suspicion(name, text, line, is_accepted))

    def passed(self, phase: str, resolution: float = 0.0, dtype: str = "float32") -> None:
        """`resolution` is its ruling's."""
        self._tally.judged(phase, resolution, "its tolerance is too wide", dtype=dtype)

    def blunt(self, phase: str, how: str, operator: str, why: str, site: Site | None) -> None:
        if self._is_accepted(operator, site):
            self._waive((operator, why), f"accepted: {operator} {_at(site)}{why}")
            self.waived_phases.add(phase)
            self.evidence["accepted calls that were not judged"] += 1
        else:
            self._doubts[doubt := _Doubt(phase, how, operator, why)] = None
            self._enter(self._tally, doubt, site)

    def add_ill_conditioned(self, phase: str, call: Observed, why: str, corrected: bool) -> None:
        """The command decides, from their effect, between a notice and a doubt."""
        if self._is_accepted(call.operator, call.site):
            return self.blunt(phase, "loose", call.operator, why, call.site)
        text = f"{call.operator} {_at(call.site)}{why}"
        own = IllConditioned(phase, call.operator, text)
        own = self.ill_conditioned.setdefault((phase, text), own)
        own.calls, own.corrected = own.calls + 1, own.corrected + corrected

    def _enter(self, tally: Tally, doubt: _Doubt, site: Site | None) -> None:
        at = self._first_site.setdefault(doubt, _at(site))
        text = f"{doubt.operator} {at}{doubt.why}".lstrip()
        if doubt.how == "loose":
            tally.judged(doubt.phase, math.inf, text)
        else:
            tally.missed(doubt.phase, text)

    def unproved(self, formula: Any, operator: str, why: str, site: Site | None) -> None:
        """It stays in doubt, unless another call proves that formula."""
        if not self._is_accepted(operator, site):
            self._formulas.setdefault(formula, (_Doubt("backward", "loose", operator, why), site))

    def proved(self, formula: Any) -> None:
        self._formulas[formula] = None

    def _is_accepted(self, operator: str, site: Site | None, where: str = "") -> bool:
        if not self.accepted:
            return False
        module = site.module if site else None
        if module is None:
            return self.accepted.covers(operator, [where])
        return self.accepted.covers(operator, [where, self.names.of(module)], type(module).__name__)

    def _waive(self, key: tuple[str, ...], notice: str) -> None:
        if key not in self._waived:
            self._waived.add(key)
            self.note(notice)

    def add(self, found: Finding, operator: str, site: Site | None, tensor: Any = None) -> bool:
        """It is named after `tensor`, or else its module. Returns whether it is the first.

        One that recurs in later steps is told once.
        """
        self.passed(found.phase)
        finding = self._placed(found, operator, site, tensor)
        if self._is_accepted(operator, site, finding.where):
            self._waive((finding.phase, operator, finding.source), describe_accepted(finding))
            return False
        places = {(x.phase, x.where, x.operator, x.source) for x in self.findings}
        place = finding.phase, finding.where, finding.operator, finding.source
        if new := place not in places and len(self.findings) < _MOST_FINDINGS:
            self.findings.append(finding)
        return new and len(self.findings) == 1

    def _placed(
        self, found: Finding, operator: str, site: Site | None, tensor: Any
    ) -> AuditFinding:
        module = site.module if site else None
        named = (self.names.of(x) for x in (tensor, module) if x is not None)
        where = next(filter(None, named), found.where or operator)
        kind = [type(module).__name__] if module is not None and tensor is None else []
        inside = [f"called at {site.library}"] if site and site.library else []
        details: dict[str, Any] = {
            "step": max(self.step, 0),
            "where": where,
            "cause": found.cause.replace("the recipe says", "the script says"),
            "context": "; ".join(filter(None, (*kind, found.context, *inside))),
            "operator": operator,
            "source": site.source if site else "",
            "accept": accept_flag(operator),
        }
        return AuditFinding(**vars(found) | details)

    def departure(self, name: str, call: Observed, error: float, allowed: float) -> None:
        """The command decides, from its list, whether that is a defect or a convention."""
        if name not in self.departures:
            found = Finding(step=0, phase="forward", where="", error=error, allowed=allowed)
            finding = self._placed(found, call.operator, call.site, None)
            if self._is_accepted(call.operator, call.site):
                self._waive((name,), describe_accepted(replace(finding, cause=name)))
            else:
                self.departures[name] = finding

    def fault(
        self, phase: Phase, operator: str, cause: str, site: Site | None, tensor: Any = None
    ) -> None:
        found = Finding(step=0, phase=phase, where="", error=math.inf, allowed=0.0, cause=cause)
        self.add(found, operator, site, tensor)

    def coverage(self) -> Coverage:
        tally = copy.deepcopy(self._tally)
        for doubt, site in filter(None, self._formulas.values()):
            self._enter(tally, doubt, site)
        return tally.coverage("audit")

    def doubted(self) -> list[str]:
        """The operators that were not judged sharply."""
        unproved = (doubt for doubt, _ in filter(None, self._formulas.values()))
        return list(dict.fromkeys(x.operator for x in (*self._doubts, *unproved) if x.operator))


def _at(site: Site | None) -> str:
    return f"at {site.source} " if site and site.source else ""
