"""Which optimizer and schedule settings go together. Each one that is given must have an effect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from conformance._toml import suggest

if TYPE_CHECKING:
    from conformance._recipes import Recipe

_ADAM = ("beta1", "beta2", "eps")
_OWN_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    "optimizer": {"sgd": ("momentum", "dampening", "nesterov"), "adam": _ADAM, "adamw": _ADAM},
    "schedule": {"constant": (), "step": ("period", "factor"), "cosine": ("period", "minimum")},
}
_IMPLEMENTATIONS = ("default", "plain", "multi_tensor", "fused")


def idle_keys(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    """The table and key of each setting that this recipe has no use for, and what it needs."""
    for table, kinds in _OWN_KEYS.items():
        chosen = kinds[getattr(recipe, table).name]
        for key in dict.fromkeys(key for keys in kinds.values() for key in keys):
            if key not in chosen:
                names = " or ".join(f'"{name}"' for name, keys in kinds.items() if key in keys)
                yield table, key, f"set `{table}.name` to {names}"
    if not recipe.schedule.warm_up_steps:
        yield "schedule", "warm_up_start", "set `schedule.warm_up_steps`"


def problems(recipe: Recipe, written: Mapping[str, Any]) -> Iterator[str]:
    """`written` is the file as parsed. Only the first problem is sure to make sense."""
    for key, value, choices in (
        ("optimizer.name", recipe.optimizer.name, _OWN_KEYS["optimizer"]),
        ("optimizer.implementation", recipe.optimizer.implementation, _IMPLEMENTATIONS),
        ("schedule.name", recipe.schedule.name, _OWN_KEYS["schedule"]),
    ):
        if value not in choices:
            yield f"`{key}` cannot be {value!r}. {suggest(value, list(choices))}"
    for table, key, need in idle_keys(recipe):
        if key in written.get(table, {}):
            yield f"`{table}.{key}` has no effect here. Remove it, or {need}."
    yield from _optimizer_problems(recipe)
    yield from _schedule_problems(recipe)


def _optimizer_problems(recipe: Recipe) -> Iterator[str]:
    optimizer = recipe.optimizer
    for key in ("nesterov", "dampening"):
        if getattr(optimizer, key) and not optimizer.momentum:
            yield f"`optimizer.{key}` needs momentum. Remove it, or set `optimizer.momentum`."
    if optimizer.nesterov and optimizer.dampening:
        yield "`optimizer.nesterov` is not defined with `optimizer.dampening`. Remove one of them."
    if optimizer.clip_norm and optimizer.clip_value:
        yield "`optimizer.clip_norm` and `optimizer.clip_value` exclude each other. Remove one."
    if optimizer.name == "adamw" and not optimizer.weight_decay:
        yield '"adamw" without decay is "adam". Set `optimizer.weight_decay` or `optimizer.name`.'
    for key in ("dampening", "beta1", "beta2"):
        if recipe.steps == 1 and key in optimizer.choices():
            yield f"`optimizer.{key}` has no effect on the first step. Remove it, or raise `steps`."


def _schedule_problems(recipe: Recipe) -> Iterator[str]:
    schedule = recipe.schedule
    last = recipe.steps - 1 - schedule.warm_up_steps
    if schedule.name != "constant" and last < 1:
        yield (
            f'the "{schedule.name}" schedule needs two steps after the warm-up. '
            "Raise `steps`, or lower `schedule.warm_up_steps`."
        )
    if schedule.name == "step" and not 1 <= (schedule.period or 0) <= last:
        yield f"the rate would never drop. Set `schedule.period` to at most {last}."
    if schedule.name == "cosine" and (schedule.period or last) < last:
        yield f"the cosine would rise again. Remove `schedule.period`, or set it to {last} or more."
    if schedule.minimum >= recipe.optimizer.learning_rate:
        yield "the rate would not fall. Set `schedule.minimum` below `optimizer.learning_rate`."
