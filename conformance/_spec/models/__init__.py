"""The built-in models: one file each. Nothing outside this package knows their layers."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from conformance._core.contract import Layer, Setup
from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._spec.discovery import entries
from conformance._spec.models.model import Model


@cache
def all_models() -> dict[str, Model]:
    return {x.name: x for x in entries(__name__, Model)}


def find_model(name: str, config: Mapping[str, Any] | None = None) -> Model:
    if name not in (models := all_models()):
        raise CannotJudge(f"there is no model `{name}`. {suggest(name, list(models))}")
    return _configured(models[name], tuple(config.items())) if config else models[name]


@cache
def _configured(model: Model, config: tuple[tuple[str, Any], ...]) -> Model:
    return model.configured(dict(config))


def model_of(setup: Setup) -> Model:
    return find_model(setup.model, setup.config)


def model_layers(setup: Setup) -> list[Layer]:
    """The layers of the setup's model, in forward order. The last gives the logits."""
    return model_of(setup).layers(setup.classes, setup.image_size)
