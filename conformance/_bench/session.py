"""One `conformance bench`, from its workloads to its results."""

from collections.abc import Sequence

from conformance._bench.plan import BenchPlan
from conformance._bench.steps import time_steps
from conformance._bench.subgraphs import time_subgraphs
from conformance._bench.workloads import STEPS, SUBGRAPHS
from conformance._core.errors import CannotJudge, Skipped
from conformance._io.results.result import Result
from conformance._io.results.timing import Timing
from conformance._io.targets import KnownTarget, all_adapters, all_targets
from conformance._runtime.settings import Settings


def usual_targets(settings: Settings) -> list[KnownTarget]:
    """Of each installed framework, the first eager target, and the first quick static one.

    None with a known defect, which would only fail.
    """
    chosen = []
    for adapter in all_adapters():
        try:
            settings.interpreter(adapter)
        except Skipped:
            continue
        own = [x for x in all_targets() if x.adapter is adapter]
        own = [x for x in own if not x.spec.slow and not x.spec.known_defect]
        for static in (False, True):
            chosen += [x for x in own if x.spec.static == static][:1]
    if not chosen:
        raise CannotJudge("no framework with a quick target is installed. Name a --target.")
    return chosen


def run_bench(plan: BenchPlan, workloads: Sequence[str], batch: int | None) -> list[Result]:
    """Each workload's ratios are to its first timing."""
    steps, subgraphs = ([x for x in own if x in workloads] for own in (STEPS, SUBGRAPHS))
    try:
        entries = time_steps(plan, steps) if steps else []
        entries += time_subgraphs(plan, subgraphs, batch) if subgraphs else []
    finally:
        plan.checker.pool.progress.clear()
    first: dict[str, Timing] = {}
    for entry in (x for x in entries if x.client):
        entry.result.timing = timing = entry.timing()
        base = first.setdefault(entry.workload, timing)
        timing.ratio, timing.against = timing.median_seconds / base.median_seconds, base.contender
    return [entry.result for entry in entries]
