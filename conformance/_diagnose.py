"""Finds the first wrong place: replay at every step, in float32 and then in float64."""

from collections.abc import Iterator
from dataclasses import dataclass

from conformance._checker import Checker, every_step
from conformance._errors import Skipped
from conformance._judge.verdict import Verdict
from conformance._recipes import Recipe
from conformance._runs.run import Run
from conformance._targets import KnownTarget


@dataclass(frozen=True)
class Diagnosis:
    verdicts: list[Verdict]
    """If one of them differs, it is the last."""
    run: Run
    """The one behind the last verdict."""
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
            yield checker.judge_replay(replayed), checker.pool.run(replayed)
        if against_golden:
            yield against_golden, run

    results: list[tuple[Verdict, Run]] = []
    skipped: list[str] = []
    for each in dtypes:
        try:
            for result in checks(each):
                results.append(result)
                if not result[0].conforms and result[0].check == "replay":
                    return _conclude(results, skipped)
        except Skipped as reason:
            if not results:
                raise
            skipped.append(f"{each}: {reason}")
    return _conclude(results, skipped)


def _conclude(results: list[tuple[Verdict, Run]], skipped: list[str]) -> Diagnosis:
    results = sorted(results, key=lambda result: not result[0].conforms)
    return Diagnosis([verdict for verdict, _ in results], results[-1][1], skipped)
