"""The operator table: one file for each operator, or family of them."""

from functools import cache

from conformance._spec.discovery import entries
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import OperatorSpec
from conformance._spec.strides import with_strides


@cache
def all_operators() -> dict[str, OperatorSpec]:
    specs = entries(__name__, OperatorSpec)
    return {x.name: with_strides(x) if x.differentiable and x.takes_strides else x for x in specs}


def spec_of(operator: object) -> OperatorSpec | None:
    return next((x for x in all_operators().values() if x.equations is type(operator)), None)


def equations_of(kind: str) -> type[Operator]:
    """By a `Layer`'s kind."""
    table = {x.layer_kind or x.name: x.equations for x in all_operators().values() if x.equations}
    return table[kind]
