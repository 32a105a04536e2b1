"""What a script's audit saw, as the command reads it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from conformance._audit.token_weights import TokenWeight
from conformance._audit.worker.ledger import IllConditioned
from conformance._core.coverage import Covered, added
from conformance._core.text import some
from conformance._core.verdict import AuditFinding


class Updates(msgspec.Struct, frozen=True):
    """Of one optimizer."""

    optimizer: str
    """Its class. Empty for those that never stepped."""
    first: str
    """Its first parameter."""
    taken: int
    audited: int


class Summary(msgspec.Struct):
    steps: int = 0
    audited: int = 0
    has_begun: bool = False
    rank: int = 0
    ranks: int = 1
    frameworks: dict[str, str] = {}
    levels: list[str] = []
    optimizers: bool = False
    updates: list[Updates] = []
    invariants: list[str] = []
    """The kinds of which one had something to check."""
    token_weights: list[TokenWeight] = []
    work: dict[str, int] = {}
    """By precision, the elements that calls read and wrote."""
    findings: list[AuditFinding] = []
    departures: dict[str, AuditFinding] = {}
    """By its name, the first call that shows a listed difference."""
    ill_conditioned: list[IllConditioned] = []
    effect: float | None = None
    """The most that those calls' errors move a parameter's gradient, if that was measured."""
    doubted: list[str] = []
    """The operators that were not judged sharply."""
    accepted: list[str] = []
    """The names given to --accept that matched something."""
    waived_phases: list[str] = []
    """Those with a call that was accepted without being judged."""
    not_finite_at: int | None = None
    """The step in which NaN or infinity appeared, if that was not audited."""
    coverage: dict[str, Covered] = {}
    evidence: dict[str, int] = {}
    notices: list[str] = []
    reproducer: dict[str, Any] | None = None
    ending: str = ""
    """Empty while the script runs."""
    stopped: bool = False
    """The audit ended it."""
    refusal: str = ""
    """Why it cannot be compared with a trusted command."""
    failure: str = ""
    """How the audit's own code failed. Nothing was judged after that."""

    @property
    def dtypes(self) -> list[str]:
        return sorted(self.work)

    @property
    def ended_well(self) -> bool:
        return self.ending in ("ended", "exited with status 0")


def of_ranks(ranks: Sequence[Summary]) -> Summary:
    """What several ranks found in the same place is told once."""
    whole = msgspec.structs.replace(ranks[0], steps=min(x.steps for x in ranks))
    if len(ranks) == 1:
        return whole
    places: dict[tuple[str, ...], AuditFinding] = {}
    names = [f"rank {x.rank}" if x.ranks > 1 else f"process {i}" for i, x in enumerate(ranks)]
    for name, x in ((k, x) for k, own in zip(names, ranks, strict=True) for x in own.findings):
        context = "; ".join(filter(None, (name, x.context)))
        places.setdefault((x.phase, x.where, x.operator, x.source), replace(x, context=context))
    whole.findings = sorted(places.values(), key=lambda x: x.step)
    whole.coverage = added(x.coverage for x in ranks)
    whole.evidence = dict(sum((Counter(x.evidence) for x in ranks), Counter()))
    whole.notices = list(dict.fromkeys(text for x in ranks for text in x.notices))
    whole.work = dict(sum((Counter(x.work) for x in ranks), Counter()))
    whole.updates = list(dict.fromkeys(updates for x in ranks for updates in x.updates))
    whole.departures = {name: found for x in ranks[::-1] for name, found in x.departures.items()}
    whole.ill_conditioned = [calls for x in ranks for calls in x.ill_conditioned]
    whole.doubted = list(dict.fromkeys(name for x in ranks for name in x.doubted))
    whole.invariants = list(dict.fromkeys(kind for x in ranks for kind in x.invariants))
    whole.token_weights = [
        own._replace(part=own.part * len(ranks) + i)
        for i, x in enumerate(ranks)
        for own in x.token_weights
        if x.ranks > 1 or not i
    ]
    whole.waived_phases = sorted({phase for x in ranks for phase in x.waived_phases})
    whole.accepted = sorted({name for x in ranks for name in x.accepted})
    spoilt = (x.not_finite_at for x in ranks if x.not_finite_at is not None)
    whole.not_finite_at = min(spoilt, default=None)
    whole.refusal = next((x.refusal for x in ranks if x.refusal), "")
    whole.failure = next((x.failure for x in ranks if x.failure), "")
    # A rank that has taken all its steps may fail only because the audit ended another.
    done = min((x.steps for x in ranks if x.stopped), default=math.inf)
    failed = {i: x for i, x in enumerate(ranks) if not x.ended_well and x.steps < done}
    endings = (f"{x.ending.rstrip('.')} on {names[i]}" for i, x in failed.items())
    whole.ending = some(endings, 3, ", and ") or (whole.ending if whole.ended_well else "ended")
    return whole
