"""The built-in models: one file each. Nothing outside this package knows their layers."""

from functools import cache

from conformance._core.contract import Layer, Setup
from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._spec.discovery import entries
from conformance._spec.models.model import Model


@cache
def all_models() -> dict[str, Model]:
    return {x.name: x for x in entries(__name__, Model)}


def find_model(name: str) -> Model:
    if name not in (models := all_models()):
        raise CannotJudge(f"there is no model `{name}`. {suggest(name, list(models))}")
    return models[name]


def model_layers(setup: Setup) -> list[Layer]:
    """The layers of the setup's model, in forward order. The last gives the logits."""
    return find_model(setup.model).layers(setup.classes, setup.image_size)
