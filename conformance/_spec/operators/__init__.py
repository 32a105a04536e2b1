"""The operator table: one file for each operator, or family of them."""

from functools import cache

from conformance._spec.discovery import entries
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import OperatorSpec


@cache
def all_operators() -> dict[str, OperatorSpec]:
    return {x.name: x for x in entries(__name__, OperatorSpec)}


def spec_of(operator: object) -> OperatorSpec | None:
    return next((x for x in all_operators().values() if x.equations is type(operator)), None)


def equations_of(kind: str) -> type[Operator]:
    """By a `Layer`'s kind."""
    table = {x.layer_kind or x.name: x.equations for x in all_operators().values() if x.equations}
    return table[kind]
