"""Which tests exist, how they are marked, and which runs each one needs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from conformance._core.axes import FULL, MIXED
from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._io.recipes import LONG, Recipe
from conformance._io.targets import REFERENCE, KnownTarget, all_adapters, all_targets
from conformance._spec.operators import all_operators
from conformance._training.clauses import CLAUSES

OPT_IN = {
    "slow": "takes many minutes",
    "ops": "operator tests",
    "contract": "tests of an adapter itself",
}
"""Tests with these markers run only when ``-m`` names the marker."""


@dataclass(frozen=True)
class Cell:
    """One test: a check of a target on a recipe."""

    check: str
    target: KnownTarget
    recipe: Recipe
    dtype: str

    @property
    def id(self) -> str:
        suffix = f"-{self.dtype}" if self.check == "modes" or self.dtype in MIXED else ""
        return f"{self.target.name}-{self.recipe.name}{suffix}"

    @property
    def markers(self) -> list[str]:
        if self.target is REFERENCE:
            return [self.target.name]
        long = self.recipe.name in LONG
        return [
            *_target_markers(self.target),
            *(["slow"] if long and self.target.spec.slow else []),
        ]

    @property
    def sides(self) -> list[KnownTarget]:
        """The targets whose runs it needs."""
        dynamic = self.target.dynamic if self.check == "modes" else None
        return [self.target, *([dynamic] if dynamic else [])]


@dataclass(frozen=True)
class NamedCell:
    """One test without a recipe: the search of an operator, or a clause of the adapter contract."""

    marker: str
    target: KnownTarget
    name: str

    @property
    def id(self) -> str:
        return f"{self.target.name}-{self.name}"

    @property
    def markers(self) -> list[str]:
        return [*_target_markers(self.target), self.marker]


AnyCell = Cell | NamedCell


def group_of(cell: AnyCell) -> str:
    """Tests of one group share runs or a worker, so they belong on one machine."""
    if isinstance(cell, Cell):
        return f"{cell.target.adapter.name}-{cell.recipe.name}"
    return cell.target.name


def _target_markers(target: KnownTarget) -> list[str]:
    return [target.name, target.adapter.name, "static" if target.spec.static else "dynamic"]


def named_cells(check: str) -> Iterator[NamedCell]:
    marker, names = ("ops", all_operators()) if check == "operator" else ("contract", CLAUSES)
    for target in (x for x in all_targets() if x is not REFERENCE):
        yield from (NamedCell(marker, target, name) for name in names)


def cells(
    check: str, recipes: Iterable[Recipe], precisions: Iterable[str] = FULL
) -> Iterator[Cell]:
    dtypes = [x for x in precisions if check == "modes" or (x == "float64") == (check == "meaning")]
    for recipe in (x for x in recipes if check != "resume" or x.steps > 1):
        for target in all_targets():
            if (target is not REFERENCE or check == "meaning") and (
                target.dynamic or check != "modes"
            ):
                yield from (Cell(check, target, recipe, dtype) for dtype in dtypes)


def markers() -> dict[str, str]:
    return {
        **{target.name: "a conformance target" for target in all_targets()},
        **{adapter.name: "every target of this framework" for adapter in all_adapters()},
        "static": "every static-graph target",
        "dynamic": "every eager target",
        **{name: f"{meaning}; runs only when -m names it" for name, meaning in OPT_IN.items()},
    }


def named_markers(expression: str) -> set[str]:
    return set(re.findall(r"[^\s()]+", expression)) - {"and", "or", "not"}


def unasked_defects(expression: str) -> list[KnownTarget]:
    """Targets that are known to fail, and that ``-m`` names neither itself nor by framework."""
    named = named_markers(expression)
    return [
        x for x in all_targets() if x.spec.known_defect and not named & {x.name, x.adapter.name}
    ]


def reject_unknown_markers(expression: str) -> None:
    """In ``-m "a or b"`` pytest would pass over a mistyped one in silence."""
    known = list(markers())
    for name in sorted(named_markers(expression) - set(known)):
        raise CannotJudge(f"-m: there is no marker `{name}`. {suggest(name, known)}")
