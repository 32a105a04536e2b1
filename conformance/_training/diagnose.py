"""Finds the first wrong place: replay at every step and the graph check, in float32 and float64."""

from collections.abc import Iterator
from dataclasses import dataclass

from conformance._core.axes import MIXED
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.verdict import THE_GOLDEN, Finding, Verdict, demand_sharpness
from conformance._io.recipes import Recipe
from conformance._io.reproducers.folder import Reproducer
from conformance._io.runs.run import Run, RunInfo
from conformance._io.targets import KnownTarget
from conformance._training.checker import Checker, every_step
from conformance._training.worker.replay.isolate import case_key


@dataclass(frozen=True)
class Diagnosis:
    verdicts: list[Verdict]
    """If one of them differs, it is the last."""
    run: Run
    """The one behind a verdict that differs, or else the last that was judged."""
    skipped: list[str]


def diagnose(checker: Checker, target: KnownTarget, recipe: Recipe, dtype: str | None) -> Diagnosis:
    dtypes = [dtype] if dtype else ["float32", "float64"]
    judged = checker.store.has_golden(recipe)
    # Replay in float64 is worth its time only if the cheaper run against the golden differs.
    cheap = {"float64"} if judged and not dtype else set()
    requests = {
        x: checker.request(target, recipe, x) if x in cheap else every_step(target, recipe, x)
        for x in dtypes
    }
    checker.pool.start(*requests.values())

    def checks(dtype: str) -> Iterator[tuple[Verdict, Run]]:
        run = checker.pool.run(requests[dtype])
        against_golden = checker.judge_golden(run, recipe) if judged else None
        if dtype not in cheap or not (against_golden and against_golden.conforms):
            replayed = every_step(target, recipe, dtype)
            verdicts = checker.examine(replayed)
            yield from ((x, checker.pool.run(replayed)) for x in verdicts)
            if verdicts[-1].differs:
                return
        if against_golden:
            yield against_golden, run

    results: list[tuple[Verdict, Run]] = []
    skipped: list[str] = []
    for each in dtypes:
        try:
            results += checks(each)
        except Skipped as reason:
            if not results:
                raise
            skipped.append(f"{each}: {reason}")
        if any(x.differs and x.against != THE_GOLDEN for x, _ in results):
            break
    return _conclude(results, skipped)


def _conclude(results: list[tuple[Verdict, Run]], skipped: list[str]) -> Diagnosis:
    results = sorted(results, key=lambda result: result[0].differs)
    verdicts = [verdict for verdict, _ in results]
    demand_sharpness(verdicts)
    # Programs find the other checks in the JSON by their positions.
    verdicts.sort(key=lambda x: (x.differs, x.check == "graph" and not x.differs))
    return Diagnosis(verdicts, results[-1][1], skipped)


def finding_reproducer(target: KnownTarget, info: RunInfo, finding: Finding) -> Reproducer:
    key = case_key(finding.phase, finding.where)
    if info.replay is None or key not in info.replay.cases:
        raise CannotJudge(f"the difference at {finding.where} is not one operator's result.")
    if info.dtype in MIXED:
        raise CannotJudge(f"an operator cannot be run alone as it ran under {info.dtype}.")
    if "obstacle" in (case := info.replay.cases[key]):
        raise CannotJudge(f"{finding.where} {case['obstacle']}.")
    title = (
        f"{target.name} {info.versions[target.adapter.name]}, {info.dtype}: {finding.where}, "
        f"{finding.phase}, at step {finding.step} of {info.recipe}"
    )
    options = case["call"]["options"] | {"dtype": info.dtype}
    if "layout" in info.platform and "layout" in options:
        options["layout"] = "nhwc"
    call = case["call"] | {"options": options, "mode": target.spec.mode, "device": info.device}
    return Reproducer(title, call, case["inputs"], case["expected"])
