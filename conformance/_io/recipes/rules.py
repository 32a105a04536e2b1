"""Which settings go together, and the limits. Each one that is given must have an effect."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from conformance._core.text import suggest
from conformance._io.recipes.schema import NAME_DATA, OWN_KEYS, Recipe, idle_keys
from conformance._spec.models import all_models

_IMPLEMENTATIONS = ("default", "plain", "multi_tensor", "fused")
_AUGMENTATIONS = ("none", "pad_crop", "resized_crop")

_PHOTOGRAPHS = 6
_MOST_STORED_STEPS = 1000
_MOST_STORED_BYTES = 2**29
_MOST_STORED_BATCH = 256
_MOST_BATCH_PIXELS = 32 * 224 * 224
_MOST_SCHEDULED_STEPS = 10**6
_MOST_PARAMETERS = 2**29
PATH_KEYS = (("data", "path"), ("data", "tokenizer"), ("init", "weights"))


def problems(recipe: Recipe, written: Mapping[str, Any]) -> Iterator[str]:
    """`written` is the file as parsed. Only the first problem is sure to make sense."""
    for table, key in PATH_KEYS:
        if (path := written.get(table, {}).get(key)) is not None and (
            not path.strip() or "\0" in path
        ):
            fault = "holds a NUL character" if path.strip() else "is empty"
            yield f"`{table}.{key}` {fault}. Give it a path, or remove it."
    if not recipe.steps and not recipe.epochs:
        yield "missing required field `steps`. Set it, or `epochs` for a data set."
    if not recipe.data.path and (recipe.epochs or recipe.data.augment != "none"):
        yield f"this recipe trains on your own data: {NAME_DATA}."
    for key, value, choices in (
        ("model.name", recipe.model.name, all_models()),
        ("data.augment", recipe.data.augment, _AUGMENTATIONS),
        ("optimizer.name", recipe.optimizer.name, OWN_KEYS["optimizer"]),
        ("optimizer.implementation", recipe.optimizer.implementation, _IMPLEMENTATIONS),
        ("schedule.name", recipe.schedule.name, OWN_KEYS["schedule"]),
    ):
        if value not in choices:
            yield f"`{key}` cannot be {value!r}. {suggest(value, list(choices))}"
    for table, key, need in idle_keys(recipe):
        if key in written.get(table, {}):
            yield f"`{table}.{key}` has no effect here. Remove it, or {need}."
    size = "sequence_length" if recipe.config else "image_size"
    if not getattr(recipe.data, size):
        yield f"missing required field `data.{size}`. Set it."
    yield from _optimizer_problems(recipe)
    yield from _language_model_problems(recipe.config, recipe) if recipe.config else ()
    yield from _data_problems(recipe)
    if not recipe.epochs:
        yield from schedule_problems(recipe)


def size_problem(recipe: Recipe) -> str:
    """Why the batches cannot all be held at once, as they are for a golden; or nothing."""
    data = recipe.data
    batch = max(data.batch_size, data.eval_batch_size or 0)
    if recipe.config and batch > _MOST_STORED_BATCH:
        return f"a batch is over the limit of {_MOST_STORED_BATCH} rows. Lower `data.batch_size`."
    if batch > _MOST_STORED_BATCH or batch * data.image_size**2 > _MOST_BATCH_PIXELS:
        return (
            f"a batch is over the limit of {_MOST_STORED_BATCH} images, or the pixels of 32 images "
            "of 224 px. Lower `data.batch_size` or `data.image_size`."
        )
    if recipe.steps > _MOST_STORED_STEPS:
        return f"`steps` is over the limit of {_MOST_STORED_STEPS}. Lower it, or {NAME_DATA}."
    if recipe.steps * data.batch_size * data.image_size**2 * 3 * 4 > _MOST_STORED_BYTES:
        return (
            f"the images of all steps are over the limit of {_MOST_STORED_BYTES // 2**20} "
            "MiB. Lower `steps`, `data.batch_size` or `data.image_size`."
        )
    if recipe.config and batch * data.sequence_length * recipe.config["vocabulary"] > 2**26:
        return (
            f"a batch is over the limit of {2**26:,} logits. Lower `data.batch_size` or "
            "`data.sequence_length`."
        )
    return ""


def _language_model_problems(config: Mapping[str, Any], recipe: Recipe) -> Iterator[str]:
    heads, size = config["heads"], config.get("head_size")
    if not size and config["width"] % heads:
        yield f"{heads} heads do not divide a width of {config['width']}. Change `model.heads`."
    if heads % config.get("key_value_heads", 1):
        yield f"{heads} heads cannot be grouped evenly. Change `model.key_value_heads`."
    if "rotary_base" in config and (size or config["width"] // heads) % 2:
        yield "rotary positions need an even head size. Change `model.heads` or `model.head_size`."
    if recipe.model.padding_index >= config["vocabulary"]:
        yield f"the model has {config['vocabulary']} tokens. Lower `model.padding_index`."
    if recipe.data.sequence_length > config["positions"]:
        yield f"the model has {config['positions']} positions. Lower `data.sequence_length`."
    if sum(map(math.prod, recipe.architecture.shapes(0, 0).values())) > _MOST_PARAMETERS:
        yield f"the model is over the limit of {_MOST_PARAMETERS:,} parameters. Use a smaller one."


def _data_problems(recipe: Recipe) -> Iterator[str]:
    data, parallel = recipe.data, recipe.parallel
    if data.batch_size % parallel.shards:
        yield (
            f"a batch of {data.batch_size} cannot be split evenly over {parallel.ranks} ranks and "
            f"{parallel.accumulation} micro-batches. `data.batch_size` counts the samples of all "
            f"of them: make it a multiple of {parallel.shards}."
        )
    images = data.batch_size // parallel.shards
    if problem := recipe.architecture.shard_problem(images, data.image_size):
        yield f"{problem}. Raise `data.batch_size` or `data.image_size`."
    if not data.path and recipe.model.classes < _PHOTOGRAPHS:
        yield f"the shipped photographs need `model.classes` >= {_PHOTOGRAPHS}. Raise it."
    if not data.path and (problem := size_problem(recipe)):
        yield problem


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


def schedule_problems(recipe: Recipe) -> Iterator[str]:
    schedule = recipe.schedule
    last = recipe.steps - 1 - schedule.warm_up_steps
    if schedule.choices() and recipe.steps > _MOST_SCHEDULED_STEPS:
        yield f"a schedule is limited to {_MOST_SCHEDULED_STEPS:,} steps. Train for fewer."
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
