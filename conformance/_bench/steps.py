"""Timing whole train and eval steps, of targets that pass the suite's checks."""

from collections.abc import Sequence
from contextlib import ExitStack

from conformance._bench.measurement import Measurement, attempt, profile, time_in_turns
from conformance._bench.plan import BenchPlan
from conformance._core.axes import as_platform, describe_axes, with_axes
from conformance._core.verdict import coverage_of
from conformance._io.results.result import STATUSES
from conformance._io.targets import KnownTarget
from conformance._report.messages import describe_briefly, describe_failure
from conformance._training.checker import chosen_steps

_WARM_UP, _REPEATS = 3, 20


def time_steps(plan: BenchPlan, workloads: Sequence[str]) -> list[Measurement]:
    """First calls come before the checks, which would fill a compiler's cache."""
    recipe, pool = plan.recipe, plan.checker.pool
    split, data = recipe.parallel, recipe.data
    axes = describe_axes(as_platform(split.ranks, split.accumulation, pool.settings.channels_last))
    each = f"{data.sequence_length} tokens" if recipe.config else f"{data.image_size} px"
    sizes = f"batch {data.batch_size}, {each}"
    setting = with_axes(recipe.name, plan.dtype, sizes, axes)
    entries = {x: [plan.entry(x, name, setting) for name in workloads] for x in plan.targets}
    with ExitStack() as stack:
        plan.start(recipe, entries.items(), stack)
        for own in (x for x in entries.values() if x[0].client):
            with attempt(*own):
                _first_calls(own, str(pool.inputs_folder(recipe)))
        ready = [x for x, own in entries.items() if own[0].client]
        pool.start(*(chosen_steps(x, recipe, plan.dtype) for x in ready))
        for target in ready:
            with attempt(*entries[target]):
                _check(plan, target, entries[target])
        pool.wait()
        by_workload = [list(own) for own in zip(*entries.values(), strict=True)]
        for own in by_workload:
            time_in_turns(own, plan.budget(_WARM_UP, _REPEATS))
        everyone = [entry for own in by_workload for entry in own]
        for entry in (x for x in everyone if x.client):
            with attempt(entry):
                proof = entry.ask("proving its mode", "conclude")["evidence"]
                entry.result.environment["ran as"] = proof
        for entry in (x for x in everyone if x.client):
            profile(entry, plan.trace, plan.trace_every)
    return everyone


def _first_calls(entries: list[Measurement], inputs: str) -> None:
    built = entries[0].ask("building", "build", inputs=inputs)["seconds"]
    for entry in entries:
        reply = entry.ask("first call", "first", workload=entry.workload)
        entry.build_seconds, entry.first_seconds = built, reply["seconds"]


def _check(plan: BenchPlan, target: KnownTarget, entries: list[Measurement]) -> None:
    recipe, checker = plan.recipe, plan.checker
    request = chosen_steps(target, recipe, plan.dtype)
    verdicts = checker.examine(request)[::-1]
    if checker.store.has_golden(recipe):
        verdicts.append(checker.judge_golden(checker.pool.run(request), recipe))
    wrong = min(verdicts, key=lambda x: (not x.differs, x.conforms))
    replay = next(x for x in verdicts if x.check == "replay")
    for entry in entries:
        result = entry.result
        result.divergences, result.coverage = replay.divergences, coverage_of(verdicts)
        result.status, result.text = "ok", f"replay: {replay.summary}"
        if not wrong.conforms:
            entry.client, result.status, result.findings = (
                None,
                STATUSES[wrong.word],
                wrong.findings,
            )
            result.text, result.message = describe_briefly(wrong), describe_failure(wrong)
