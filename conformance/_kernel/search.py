"""Trying a kernel on every case, and making the first failure as small as it can be."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from conformance._audit.worker.kernels.references import with_leading_arguments
from conformance._core.errors import CannotJudge
from conformance._kernel.kits import KernelKit, kit_for
from conformance._kernel.space import GRADIENT, Input, Space
from conformance._kernel.trial import Outcome, Trial
from conformance._kernel.values import EXAMPLE
from conformance._search.shrink import shrink
from conformance._spec.operator_spec import Case
from conformance._spec.precision import PRECISIONS
from conformance._spec.strides import CONTIGUOUS

_SHRINKING_SECONDS = 60
_MOST_SHOWN = 16
"""The elements of an input that a failure prints."""


def search_kernel(
    kernel: Callable[..., Any], reference: Callable[..., Any], examples: Sequence[Any]
) -> tuple[bool, str]:
    """Whether it conforms, and the report."""
    if not (callable(kernel) and callable(reference)):
        raise CannotJudge("assert_kernel takes two functions, and then the example's arguments.")
    kit, name = kit_for(examples), _name(kernel)
    is_marked = any(isinstance(x, kit.tensor_type) and kit.is_trained(x) for x in examples)
    space = Space(_arguments(kit, examples, _parameters(reference, len(examples)), is_marked))
    trial = Trial(kit, kernel, with_leading_arguments(reference), space, is_marked)
    counts, refusals, first = Counter[str](), dict[str, None](), None
    for options in space.cases():
        outcome = Outcome("invalid")
        for case in filter(space.spec.allows, options):
            if (outcome := trial(case)).word not in ("invalid", "refused"):
                break
        if outcome.word == "wrong" or (not first and outcome.word == "refused"):
            return False, _failure(name, trial, case, outcome)
        first = first or _checked(name, outcome)
        counts[outcome.word] += 1
        refusals |= {outcome.lines["wrong"]: None} if outcome.word == "refused" else {}
    assert first
    ways = "forward and backward" if first.has_backward else "forward; it has no backward"
    lines = [f"{name} conforms to its reference in {counts['right']} cases, {ways}"]
    if refusals:
        lines.append(f"  refused    {counts['refused']} more, as when {next(iter(refusals))}")
    if counts["undecided"]:
        lines.append(f"  undecided  {counts['undecided']} more, which its precision cannot compute")
    return True, "\n".join(lines)


def _checked(name: str, outcome: Outcome) -> Outcome:
    """The example's own."""
    if outcome.word == "invalid":
        raise CannotJudge(
            f"the reference of {name} raised {outcome.lines.get('error')}. It is called with the "
            "example's arguments in float64, so write it in plain operators."
        )
    if outcome.word == "undecided":
        raise CannotJudge(f"{name} cannot be judged on this example: {outcome.lines['doubt']}.")
    if outcome.without_gradient:
        raise CannotJudge(
            f"{name} gives no gradient to {', '.join(outcome.without_gradient)}. To say whether it "
            "should, make just those tensors of the example require a gradient that need one."
        )
    return outcome


def _name(kernel: Any) -> str:
    owner = getattr(kernel, "__self__", None)
    name = owner.__name__ if inspect.isclass(owner) else getattr(kernel, "__name__", "")
    return name if name.isidentifier() else "the kernel"


def _parameters(reference: Any, count: int) -> list[str]:
    names: list[str] = []
    with suppress(ValueError, TypeError):
        own = inspect.signature(reference).parameters.values()
        names = [x.name for x in own if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"argument {i}" for i in range(len(names), count))]


def _arguments(kit: KernelKit, examples: Any, names: list[str], is_marked: bool) -> list[Any]:
    """Unless some tensors are marked as needing a gradient, all floats do."""
    arguments = list(examples)
    for i, x in enumerate(examples):
        if isinstance(x, kit.tensor_type):
            (dtype, device, strides, trained), values = kit.form(x), kit.read(x)
            if "complex" in dtype or "float8" in dtype or values is None or not values.size:
                raise CannotJudge(
                    f"the example's {names[i]} is empty, or is not a dense tensor of real numbers "
                    "in 16 bits or more. Give another, or let both functions make it."
                )
            values = values.astype(float) if dtype in PRECISIONS else values
            trained = trained if is_marked else dtype in PRECISIONS
            arguments[i] = Input(names[i], values, (dtype, device, strides, trained))
    return arguments


def _failure(name: str, trial: Trial, case: Case, outcome: Outcome) -> str:
    if outcome.word == "wrong":
        outcomes = [outcome]

        def fails(other: Case) -> bool:
            """In the same phase, so that shrinking does not slip to another fault."""
            own = trial(other)
            if is_alike := (own.word, own.phase) == (outcome.word, outcome.phase):
                outcomes.append(own)
            return is_alike

        case = shrink(trial.space.spec, case, fails, _SHRINKING_SECONDS)
        outcome = outcomes[-1]
    how = [f"{case['values'].replace('_', ' ')} values"]
    if case.strides not in (CONTIGUOUS, EXAMPLE) and case.strided == GRADIENT:
        how.append(f"{GRADIENT} is {case.strides}")
    arguments = trial.space.arguments(case)
    lines = [("case", ", ".join(map(_describe, arguments))), ("with", "; ".join(how))]
    lines += outcome.lines.items()
    small = (x for x in arguments if isinstance(x, Input) and 0 < x.values.size <= _MOST_SHOWN)
    lines += [(x.name, str(x.values.tolist())) for x in small]
    rows = (f"  {key:<7} {text}" for key, text in lines if text)
    return "\n".join([f"{name} differs from its reference", *rows])


def _describe(x: Any) -> str:
    if not isinstance(x, Input):
        return repr(x)
    strides = f" with strides {list(x.form[2])}" if x.form[2] else ""
    return f"{x.name}: {x.form[0]}{list(x.values.shape)}{strides}"
