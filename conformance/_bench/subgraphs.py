"""Timing the five subgraphs, fused and unfused, where their results are the reference's."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

from conformance._bench.measurement import Measurement, attempt, profile, time_in_turns
from conformance._bench.plan import BenchPlan
from conformance._core.axes import with_axes
from conformance._core.errors import Skipped
from conformance._core.expectation import Expectation
from conformance._io.targets import KnownTarget
from conformance._search.example import Example
from conformance._search.excuses import applying
from conformance._spec.conventions import Conventions
from conformance._spec.operator_spec import DTYPES
from conformance._spec.operators import all_operators
from conformance._training.clients import TargetClient

_WARM_UP = _REPEATS = 100

Contender = tuple[KnownTarget, str]


def time_subgraphs(
    plan: BenchPlan, workloads: Sequence[str], batch: int | None
) -> list[Measurement]:
    """Each variant has a worker of its own, as a compiler's settings are global."""
    contenders = [
        (target, variant)
        for target in plan.targets
        for variant in (("unfused", "fused") if target.spec.static else ("",))
    ]
    entries: dict[Contender, list[Measurement]] = {x: [] for x in contenders}
    for workload in workloads:
        setting = _setting(_example(plan, workload, batch))
        for (target, variant), own in entries.items():
            own.append(plan.entry(target, workload, setting, variant))
    for (target, _), own in entries.items():
        with attempt(*own):
            _require_subgraphs(plan, target)
    with ExitStack() as stack:
        for index, workload in enumerate(workloads):
            example = _example(plan, workload, batch)
            expected = cache(example.expected)
            later = [(target, own[index:]) for (target, _), own in entries.items()]
            plan.start(plan.recipe.unsplit, (x for x in later if x[1][0].needs_worker), stack)
            for contender, entry in [(key, own[index]) for key, own in entries.items()]:
                with attempt(entry):
                    if entry.client and not _stage(plan, contender[0], entry, example, expected):
                        del entries[contender]
            compared = [own[index] for own in entries.values()]
            time_in_turns(compared, plan.budget(_WARM_UP, _REPEATS))
            for entry in (x for x in compared if x.client):
                profile(entry, plan.trace, plan.trace_every)
    return [entry for compared in zip(*entries.values(), strict=True) for entry in compared]


def _example(plan: BenchPlan, workload: str, batch: int | None) -> Example:
    operator = all_operators()[f"subgraph_{workload}"]
    layout = "nhwc" if plan.checker.pool.settings.channels_last else "nchw"
    case = operator.simplest.but(**operator.fixed, dtype=plan.dtype, layout=layout)
    return Example(operator, case.but(batch=batch or case.batch))


def _setting(example: Example) -> str:
    case = example.case
    sizes = "x".join(map(str, case.image)) + (f" to {case.outputs}" if "outputs" in case else "")
    return with_axes(case.dtype, sizes, "channels-last" * (case.layout == "nhwc"))


def _require_subgraphs(plan: BenchPlan, target: KnownTarget) -> None:
    if not target.adapter.operators:
        raise Skipped(f"the {target.adapter.name} adapter names no `operators` modules.")
    if plan.dtype not in DTYPES:
        raise Skipped(f"subgraphs have no {plan.dtype}.")


def _stage(
    plan: BenchPlan,
    target: KnownTarget,
    entry: Measurement,
    example: Example,
    expected: Callable[[Conventions], dict[str, Expectation]],
) -> bool:
    """False if the target has no such variant."""
    client: TargetClient | None = entry.client
    assert client is not None
    result, device = entry.result, client.setup.device
    own = Example(example.operator, example.case.but(fused=entry.variant == "fused"))
    listed = [
        x
        for x in applying(plan.checker.store.divergences, own.operator, own.case)
        if own.operator.name in x.operators and x.concerns(target.name, result.environment, device)
    ]
    for defect in (x for x in listed if x.excuses):
        raise Skipped(f"it cannot be checked, by the known divergence `{defect.name}`.")
    call = own.call(target.spec.mode, device) | {"repeatable": client.setup.repeatable}
    reply = entry.ask(
        "first call", "subgraph", inputs=example.inputs, workload=entry.workload, call=call
    )
    if "absent" in reply:
        client.close()
        return False
    entry.build_seconds, entry.first_seconds = reply["built"], reply["seconds"]
    found, names = reply["results"], tuple(x.name for x in listed)
    wrong = example.faults(expected(()), found)
    if wrong and listed and not example.faults(expected(names), found):
        wrong, result.divergences = {}, [x.line for x in listed]
    result.status, result.text = "ok", "its results are the reference's"
    if wrong:
        entry.client, result.status, result.text = None, "differs", next(iter(wrong.values()))
        lines = "".join(f"\n  {text}" for text in wrong.values())
        result.message = f"{entry.contender} / {entry.workload}: differs from the reference{lines}"
    return True
