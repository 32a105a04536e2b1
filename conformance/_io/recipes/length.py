"""How long a recipe trains, and how much of that a golden covers."""

from msgspec.structs import replace

from conformance._core.errors import CannotJudge
from conformance._io.recipes.rules import schedule_problems, size_problem
from conformance._io.recipes.schema import Recipe

GOLDEN_STEPS = 10


def in_steps(recipe: Recipe, steps_per_epoch: int) -> Recipe:
    """The same training, with no `epochs`."""
    if not recipe.epochs:
        return recipe
    steps = recipe.epochs * steps_per_epoch
    counted = replace(recipe, epochs=0, steps=min(steps, recipe.steps or steps))
    if problem := next(schedule_problems(counted), None):
        raise CannotJudge(f"{recipe.name}, of {counted.steps} steps on this data: {problem}")
    return counted


def golden_steps(recipe: Recipe, steps_per_epoch: int) -> Recipe:
    """What a golden covers: all of a recipe of `steps` that fits the limits, else the first ten."""
    whole = in_steps(recipe, steps_per_epoch)
    if not recipe.epochs and not size_problem(recipe):
        return whole
    return replace(with_period(whole), steps=min(whole.steps, GOLDEN_STEPS))


def with_period(recipe: Recipe) -> Recipe:
    """A cosine's rates then no longer depend on `steps`."""
    schedule = recipe.schedule
    if schedule.name != "cosine" or schedule.period:
        return recipe
    return replace(recipe, schedule=replace(schedule, period=recipe.steps - schedule.warm_up_steps))
