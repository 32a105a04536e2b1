"""Coverage in plain words."""

from collections.abc import Sequence

from conformance._core.axes import MIXED
from conformance._core.coverage import Coverage, Covered, sharp_error
from conformance._core.verdict import Word
from conformance._io.results.result import Result, overall_coverage


def describe_verdict(word: Word, coverage: Sequence[str]) -> str:
    """What was covered matters only while nothing is wrong."""
    return "\n  ".join([f"verdict: {word}", *(() if word == "differs" else coverage)])


def describe_results(results: Sequence[Result]) -> list[str]:
    """Each mixed precision has lines of its own, since sharp means less there."""
    lines = []
    for kind in dict.fromkeys(x.dtype if x.dtype in MIXED else "" for x in results):
        own = (x for x in results if (x.dtype if x.dtype in MIXED else "") == kind)
        found = describe_coverage(overall_coverage(own), kind)
        lines += [f"{kind}, {line}" if kind else line for line in found]
    return lines


def describe_coverage(coverage: Coverage, dtype: str) -> list[str]:
    """A line for the phases that were judged sharply, and one for each reason why some were not."""
    sharp = [phase for phase, x in coverage.items() if x.is_sharp]
    lines = [f"judged sharply: {', '.join(sharp)}{_how_sharply(coverage, dtype)}"] if sharp else []
    others: dict[tuple[str, str], list[str]] = {}
    for phase, x in coverage.items():
        if not x.is_sharp:
            how = "judged loosely" if x.loose else "judged in part" if x.sharp else "not judged"
            others.setdefault((how, x.why), []).append(phase + _share(x))
    return lines + [f"{how}: {', '.join(phases)}: {why}" for (how, why), phases in others.items()]


def _how_sharply(coverage: Coverage, dtype: str) -> str:
    known = [x.resolution or sharp_error(dtype) for x in coverage.values() if x.is_sharp]
    # The promise is easier to read than a figure far below it.
    least = max(*known, sharp_error("float32"))
    return f" (an error of {100 * least:g}% in one tensor fails)"


def _share(covered: Covered) -> str:
    blunt = covered.loose + covered.unjudged
    return f" ({blunt} of {blunt + covered.sharp} tensors)" if covered.sharp else ""
