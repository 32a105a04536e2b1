"""What an operator search's result says."""

from pathlib import Path

from conformance._search.excuses import describe_case
from conformance._search.searcher import MOST_FAILURES, Failure, Search
from conformance._search.trial import headline
from conformance._spec.operator_spec import OperatorSpec

_LABEL = 7


def describe_search(search: Search) -> str:
    covered, untried, unreachable = search.pairs
    parts = [
        f"{search.examples} examples in {search.seconds:.1f} s",
        f"{covered} of {covered + untried} pairs of options"
        + f" ({unreachable} more cannot run)" * bool(unreachable),
    ]
    if search.lacks:
        parts.append(f"lacks {', '.join(sorted(search.lacks))}")
    return "; ".join(parts)


def describe_failures(
    target: str, operator: OperatorSpec, failures: list[tuple[Failure, Path | str]], again: str
) -> str:
    count = f"{'at least ' * (len(failures) == MOST_FAILURES)}{len(failures)}"
    lines = [f"{target} / {operator.name}: differs from the reference in {count} minimal cases"]
    if len(failures) == 1:
        lines = [lines[0].removesuffix("s")]
    for failure, script in failures:
        rows = [
            ("case", describe_case(operator.essentials(failure.case))),
            *(("wrong", headline(text)) for text in failure.outcome.faults.values()),
            ("cause", failure.cause),
            ("note", "" if failure.repeats else "it did not repeat in a new worker"),
            ("script", str(script)),
        ]
        lines += [f"  {label:<{_LABEL}} {text}" for label, text in rows if text] + [""]
    lines.append(f"  {'others':<{_LABEL}} as in {describe_case(operator.simplest)}")
    return "\n".join([*lines, f"  {'again':<{_LABEL}} {again}"])
