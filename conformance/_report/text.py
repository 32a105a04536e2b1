"""Results as text for a terminal."""

from collections.abc import Sequence

from conformance._core.axes import with_axes
from conformance._core.text import one_line
from conformance._core.verdict import worst_word
from conformance._io.results.result import Result, overall_coverage
from conformance._report.coverage import describe_coverage


def describe_passes(results: Sequence[Result]) -> str:
    """Of checks that found nothing: each one's summary, and what they cover together."""
    lines = [f"{x.check}, {x.dtype}: {x.word}; {x.text}" for x in results]
    for dtype in dict.fromkeys(x.dtype for x in results):
        coverage = overall_coverage(x for x in results if x.dtype == dtype)
        lines += [f"{dtype}, {line}" for line in describe_coverage(coverage, dtype)]
    lines += [f"known divergence: {text}" for x in results for text in x.divergences]
    lines += [f"notice: {text}" for x in results for text in x.notices]
    return "\n".join(f"  {line}" for line in dict.fromkeys(lines))


def describe_diagnosis(results: Sequence[Result], skipped: Sequence[str]) -> str:
    if (last := results[-1]).status == "differs":
        return last.message
    word = worst_word(x.word for x in results)
    title = f"{last.target} / {with_axes(last.recipe, last.axes)}: {word}"
    return "\n".join([title, describe_passes(results), *(f"  skipped {x}" for x in skipped)])


def describe_run(results: Sequence[Result], head: Sequence[str], remarks: Sequence[str]) -> str:
    passes = describe_passes([x for x in results if x.status != "differs"])
    failures = (x.message for x in results if x.status == "differs")
    return "\n".join(filter(None, (*head, passes, *(f"  {x}" for x in remarks), *failures)))


def describe_comparison(results: Sequence[Result]) -> str:
    """The first is about the losses. The others are the checks of the sides that are runs."""
    own, *checks = (x for x in results if x.check != "run")
    word = worst_word(x.word for x in (own, *checks))
    lines = [f"{word}: {own.text}"]
    wrong = [x for x in checks if x.word == word != "conforms"]
    if wrong and not own.findings:
        how = "fails" if word == "differs" else "is left in doubt by"
        lines[0] += f", but {wrong[0].target} {how} its {wrong[0].check} check"
    for x in own.findings:
        gap = x.cause or f"{x.error:.1e} apart, allowed {x.allowed:.1e}"
        lines.append(f"  {x.where} at step {x.step}: {gap} ({x.context})")
    lines += [f"  {name:<25} {text}" for name, text in own.figures.items()]
    lines += [f"  note: {one_line(note)}" for note in own.notices]
    if word != "differs":
        lines += [f"  {line}" for line in describe_coverage(own.coverage, own.dtype)]
    for target in dict.fromkeys(x.target for x in checks):
        of_target = [x for x in checks if x.target == target]
        if passed := [x for x in of_target if x.status != "differs"]:
            lines.append(f"{target}, on its tensors:\n{describe_passes(passed)}")
        lines += [x.message for x in of_target if x.status == "differs"]
    return "\n".join(lines)


def describe_audit(result: Result) -> str:
    title = " / ".join(filter(None, (result.target, result.recipe, result.setting)))
    if result.status == "differs":
        return result.message
    lines = [result.text, *describe_coverage(result.coverage, result.dtype)]
    lines += [f"notice: {text}" for text in result.notices]
    return "\n  ".join([f"{title}: {result.word}", *map(one_line, lines)])
