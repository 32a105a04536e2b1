"""Which listed divergences apply to an example, and what they excuse."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._io.goldens.divergences import Condition, Divergence
from conformance._spec.operator_spec import Case, OperatorSpec
from conformance._spec.operators import all_operators

ERROR, CRASH = "error", "crash"
"""Stand where the name of a wrong result would, if the framework raised or the worker died."""
RACE = "race"
"""Excuses a crash that does not repeat. The example is then judged in a new worker."""
EVERY_OPERATOR = "*"

_RANGE = re.compile(r"(>=|<=|!=) *(-?\d+)")


def applying(listed: Iterable[Divergence], operator: OperatorSpec, case: Case) -> list[Divergence]:
    entries = [x for x in listed if not x.dtypes or case.dtype in x.dtypes]
    facts = _facts(operator, case) if entries else {}
    return [x for x in entries if not x.when or any(_holds(each, facts) for each in x.when)]


def excuses(entry: Divergence, fault: str, text: str) -> bool:
    return fault in entry.excuses and (fault not in (ERROR, CRASH) or entry.message in text)


def minimal_case(entry: Divergence) -> Case:
    operator = all_operators()[entry.operators[0]]
    return operator.simplest.but(**{k: _tupled(x) for k, x in (entry.case or {}).items()})


def check_entries(listed: Iterable[Divergence], path: Path) -> None:
    """A mistyped condition would never hold, or worse, be left out and always hold."""
    for entry in (x for x in listed if x.operators):
        try:
            _check(entry)
        except CannotJudge as problem:
            raise CannotJudge(f"{path}: in `{entry.name}`, {problem}") from None


def _check(entry: Divergence) -> None:
    if entry.operators == (EVERY_OPERATOR,):
        if entry.excuses != (RACE,) or entry.when:
            raise CannotJudge(f"only a {RACE}, without `when`, can concern every operator.")
        return
    _require(entry.operators, all_operators(), "operator")
    operators = [all_operators()[name] for name in entry.operators]
    if not entry.excuses and not all(entry.name in x.conventions for x in operators):
        raise CannotJudge("the reference knows no such convention. Say what it `excuses`.")
    if entry.case is None:
        raise CannotJudge("the minimal `case` is missing. Copy it from the failure's message.")
    _require(entry.case, operators[0].choices, "option")
    facts = {k: x for operator in operators for k, x in _facts(operator, operator.simplest).items()}
    for condition in entry.when:
        _require(condition, facts, "option or fact")
        for name, wanted in condition.items():
            _check_wanted(
                name, wanted, [x for each in operators for x in each.choices.get(name, ())]
            )
    case = minimal_case(entry)
    for name, value in case.items():
        choices = operators[0].choices[name]
        if name != "seed" and value not in (*choices, operators[0].fixed.get(name)):
            raise CannotJudge(f"`case.{name}` is {value!r}. Choose from: {json.dumps(choices)}.")
    if type(case.seed) is not int or not 0 <= case.seed < 2**32 or not operators[0].allows(case):
        raise CannotJudge("the `case` is not a valid one. Copy it from the failure's message.")
    if not applying([entry], operators[0], case):
        raise CannotJudge("the `case` lies outside `when` or `dtypes`. Correct one of them.")


def _check_wanted(name: str, wanted: Any, choices: list[Any]) -> None:
    """A derived fact has no `choices`."""
    for value in _listed(wanted) if choices else ():
        if not any(_matches(value, choice) for choice in choices):
            spelt = json.dumps(list(dict.fromkeys(choices)))
            pair = "A pair goes in a list, as in [[2, 3]]. " * isinstance(choices[0], tuple)
            raise CannotJudge(f"`when.{name}` is {wanted!r}. {pair}Choose from: {spelt}.")


def _require(names: Iterable[str], known: Mapping[str, Any], what: str) -> None:
    for name in names:
        if name not in known:
            raise CannotJudge(f"there is no {what} `{name}`. {suggest(name, list(known))}")


def _facts(operator: OperatorSpec, case: Case) -> dict[str, Any]:
    return {"operator": operator.name, **case, **operator.facts(case)}


def _holds(condition: Condition, facts: Mapping[str, Any]) -> bool:
    return all(
        name in facts and any(_matches(x, facts[name]) for x in _listed(wanted))
        for name, wanted in condition.items()
    )


def _matches(wanted: Any, value: Any) -> bool:
    if isinstance(wanted, str) and isinstance(value, int | float):
        limit = _RANGE.fullmatch(wanted)
        signs = {">=": (0, 1), "<=": (-1, 0), "!=": (-1, 1)}
        return bool(limit and (value > int(limit[2])) - (value < int(limit[2])) in signs[limit[1]])
    return bool(_tupled(wanted) == value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tupled(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def describe_case(options: Mapping[str, Any]) -> str:
    """An inline TOML table, as ``divergences.toml`` takes it."""
    entries = ", ".join(f"{name} = {json.dumps(value)}" for name, value in options.items())
    return f"{{ {entries} }}" if entries else "{}"
