"""A recipe's settings as adapters get them, each exact in float32."""

from typing import Any

from conformance._core.axes import MIXED, stored_as
from conformance._core.contract import Setup
from conformance._io.recipes import Recipe
from conformance._spec.operator_spec import scalar
from conformance._spec.optimizers.schedule import Schedule


def make_setup(recipe: Recipe, *, mode: str, dtype: str, device: str, threads: int) -> Setup:
    """Round each scalar to float32, because some frameworks store them so.

    `dtype` may be a mixed precision.
    """
    optimizer = recipe.optimizer
    return Setup(
        mode=mode,
        dtype=stored_as(dtype),
        device=device,
        threads=threads,
        model=recipe.model.name,
        config=recipe.config,
        sequence_length=recipe.data.sequence_length,
        no_decay=_without_decay(recipe),
        classes=recipe.model.vocabulary or recipe.model.classes,
        image_size=recipe.data.image_size,
        bn_eps=scalar(recipe.model.bn_eps),
        bn_momentum=_share(recipe.model.bn_momentum),
        learning_rate=scalar(optimizer.learning_rate),
        momentum=scalar(optimizer.momentum),
        weight_decay=scalar(optimizer.weight_decay),
        optimizer=optimizer.name,
        dampening=_share(optimizer.dampening),
        nesterov=optimizer.nesterov,
        beta1=_share(optimizer.beta1),
        beta2=_share(optimizer.beta2),
        eps=scalar(optimizer.eps),
        implementation=optimizer.implementation,
        clip_norm=optimizer.clip_norm and scalar(optimizer.clip_norm),
        clip_value=optimizer.clip_value and scalar(optimizer.clip_value),
        schedule=scheduled_rates(recipe),
        precision=dtype if dtype in MIXED else "",
        ranks=recipe.parallel.ranks,
        accumulation=recipe.parallel.accumulation,
    )


def _without_decay(recipe: Recipe) -> tuple[str, ...]:
    if not recipe.config or recipe.optimizer.decay_norms_and_biases:
        return ()
    return tuple(name for name, x in recipe.architecture.shapes(0, 0).items() if len(x) == 1)


def scheduled_rates(recipe: Recipe) -> tuple[float, ...]:
    """Each step's learning rate, or nothing if the recipe has no schedule."""
    if not (settings := recipe.schedule.choices()):
        return ()
    given: dict[str, Any] = {"period": recipe.steps - recipe.schedule.warm_up_steps, **settings}
    schedule = Schedule(learning_rate=recipe.optimizer.learning_rate, **given)
    return tuple(scalar(schedule.rate(step)) for step in range(recipe.steps))


def _share(value: float) -> float:
    """Some store a share and some its complement: this value makes both exact in float32."""
    return 1 - scalar(1 - scalar(value))
