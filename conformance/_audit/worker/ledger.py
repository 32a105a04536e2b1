"""What an audit has found and covered so far."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from conformance._audit.worker.sites import Names, Site
from conformance._core.coverage import Covered, Phase
from conformance._core.text import some
from conformance._core.verdict import AuditFinding, Finding

_MOST_FINDINGS = 50
_PHASES = ("forward", "backward", "update")


class Ledger:
    def __init__(self, names: Names) -> None:
        self.names, self.step = names, -1
        self.findings: list[AuditFinding] = []
        self.notices: dict[str, None] = {}
        self.evidence: Counter[str] = Counter()
        self.dtypes: set[str] = set()
        self.reproducer: dict[str, Any] | None = None
        """Of the first finding."""
        self._sharp: Counter[str] = Counter()
        self._blunt: Counter[tuple[str, str, str]] = Counter()
        """By phase, "loose" or "unjudged", and what it was and why."""

    def passed(self, phase: str) -> None:
        self._sharp[phase] += 1

    def blunt(self, phase: str, how: str, operator: str, why: str, site: Site | None) -> None:
        known = (x for _, _, x in self._blunt if x.startswith(f"{operator} ") and x.endswith(why))
        self._blunt[phase, how, next(known, f"{operator} {_at(site)}{why}")] += 1

    def add(self, found: Finding, operator: str, site: Site | None, tensor: Any = None) -> bool:
        """It is named after `tensor`, or else its module. Returns whether it is the first."""
        self.passed(found.phase)
        module = site.module if site else None
        named = (self.names.of(x) for x in (tensor, module) if x is not None)
        where = next(filter(None, named), found.where or operator)
        kind = [type(module).__name__] if module is not None and tensor is None else []
        inside = [f"called at {site.library}"] if site and site.library else []
        details: dict[str, Any] = {
            "where": where,
            "cause": found.cause.replace("the recipe says", "the script says"),
            "context": "; ".join(filter(None, (*kind, found.context, *inside))),
        }
        own = AuditFinding(
            **vars(found) | details, operator=operator, source=site.source if site else ""
        )
        return self.keep(replace(own, step=max(self.step, 0)))

    def keep(self, finding: AuditFinding) -> bool:
        """One that recurs in later steps is told once."""
        places = {(x.phase, x.where, x.operator, x.source) for x in self.findings}
        place = finding.phase, finding.where, finding.operator, finding.source
        if new := place not in places and len(self.findings) < _MOST_FINDINGS:
            self.findings.append(finding)
        return new and len(self.findings) == 1

    def fault(
        self, phase: Phase, operator: str, cause: str, site: Site | None, tensor: Any = None
    ) -> None:
        found = Finding(step=0, phase=phase, where="", error=math.inf, allowed=0.0, cause=cause)
        self.add(found, operator, site, tensor)

    def coverage(self) -> dict[str, Covered]:
        found = {}
        for phase in _PHASES:
            own = [(how, text, n) for (at, how, text), n in self._blunt.items() if at == phase]
            counts = {k: sum(n for how, _, n in own if how == k) for k in ("loose", "unjudged")}
            why = some((text for _, text, _ in own), between="; ")
            if own or self._sharp[phase]:
                found[phase] = Covered(
                    sharp=self._sharp[phase],
                    loose=counts["loose"],
                    unjudged=counts["unjudged"],
                    check="audit",
                    why=why,
                )
        return found


def _at(site: Site | None) -> str:
    return f"at {site.source} " if site and site.source else ""
