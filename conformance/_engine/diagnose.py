"""Finds the first wrong place: replay at every step and the graph check, in float32 and float64."""

from collections.abc import Iterator
from dataclasses import dataclass

from conformance._core.errors import Skipped
from conformance._core.verdict import Verdict, demand_sharpness
from conformance._engine.checker import Checker, every_step
from conformance._io.recipes import Recipe
from conformance._io.runs.run import Run
from conformance._io.targets import KnownTarget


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
        if any(x.differs and x.against != "the golden" for x, _ in results):
            break
    return _conclude(results, skipped)


def _conclude(results: list[tuple[Verdict, Run]], skipped: list[str]) -> Diagnosis:
    results = sorted(results, key=lambda result: result[0].differs)
    verdicts = [verdict for verdict, _ in results]
    demand_sharpness(verdicts)
    # Programs find the other checks in the JSON by their positions.
    verdicts.sort(key=lambda x: (x.differs, x.check == "graph" and not x.differs))
    return Diagnosis(verdicts, results[-1][1], skipped)
