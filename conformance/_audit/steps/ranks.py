"""Whether the ranks of a script agree with each other."""

from collections.abc import Iterable, Sequence

import numpy as np

from conformance._audit.steps.assembly import Assembly
from conformance._audit.steps.collectives import judge_collectives
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.steps.copies import Copies, is_split
from conformance._audit.steps.model_parallel import ModelParallel
from conformance._audit.steps.replicas import DataParallel
from conformance._audit.worker.recording.record import Step

_SPLIT = (
    "the ranks split the model. Only --against shows that their parts add up to the model that is "
    "meant"
)


def judge_ranks(steps: Iterable[Sequence[Step]], count: int, audited: int) -> StepComparison:
    """Each step has all its ranks. It stops at the first that is wrong."""
    found, seen, results = StepComparison("the other ranks"), 0, 0
    assembly = copies = None
    for recorded in steps:
        assembly = assembly or Assembly(recorded)
        ranks = assembly.aligned(recorded)
        if not seen and is_split(ranks):
            copies = Copies(ranks)
        seen += 1
        with np.errstate(all="ignore"):
            collectives = list(judge_collectives(ranks))
            results += len(collectives)
            if wrong := next(filter(None, collectives), None):
                found.add(wrong, wrong.cause, ranks[0])
            elif copies:
                ModelParallel(ranks, found, copies).judge()
            else:
                DataParallel(ranks, found).judge()
        if found.findings:
            break
    if seen < audited and not found.findings:
        found.tally.missed("backward", f"only {seen} of {audited} steps ran on every rank")
    found.summary = f"{count} ranks compared in {seen} step{'s' * (seen != 1)}"
    if results:
        found.summary += f", with {results:,} results of collectives"
    if copies and not any(x.held for x in ranks):
        found.notices[_SPLIT] = None
    return found
