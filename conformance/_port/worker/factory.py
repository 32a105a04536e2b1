"""Calling a user's factory of a model or of inputs."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from conformance._core.contract import Arrays, Refused, Setup, Unavailable
from conformance._core.user_model import UserModel
from conformance._runtime.worker.users_code import blaming, load

MOST_BATCHES = 16


def _require_models(adapter: Any) -> None:
    if not hasattr(adapter, "open_model"):
        raise Unavailable("its adapter takes no models. Those of torch, Paddle and OneFlow do.")


def open_model(adapter: Any, spec: str, setup: Setup, seed: int) -> UserModel:
    _require_models(adapter)
    factory, made = find(spec), []

    def build() -> Any:
        with blaming(f"your factory {spec}", "Mend it. It is called without arguments."):
            made.append(factory())
        return made[0]

    try:
        model: UserModel = adapter.open_model(build, setup, seed)
    except TypeError as wanted:
        if not (made and wanted.args and inspect.isclass(wanted.args[0])):
            raise
        found = "None" if made[0] is None else f"a {_name(type(made[0]))}"
        found = f"the class {made[0].__name__}" if inspect.isclass(made[0]) else found
        raise Refused(
            f"your factory {spec} returned {found}, but this target needs a "
            f"{_name(wanted.args[0])}. Return one, or choose the model's own framework."
        ) from None
    return model


def draw_inputs(adapter: Any, spec: str, setup: Setup, seed: int) -> list[Arrays]:
    """What a factory of inputs returns, as batches of arrays."""
    _require_models(adapter)
    factory, made = find(spec), []
    fix = "It is called without arguments, and returns a dict of arrays or a list of such dicts."
    with blaming(f"your inputs {spec}", fix):
        # An adapter seeds its framework before it calls a factory.
        with suppress(TypeError):
            adapter.open_model(lambda: made.append(factory()), setup, seed)
        own = made[0] if made else factory()
        batches = [own] if hasattr(own, "items") else islice(own, MOST_BATCHES + 1)
        found = [{str(k): np.asarray(x) for k, x in b.items() if x is not None} for b in batches]
    for name in (k for batch in found for k, x in batch.items() if x.dtype.kind not in "biuf"):
        raise Refused(f"in your inputs {spec}, `{name}` is not an array of numbers. {fix}")
    return found


def find(spec: str) -> Callable[..., Any]:
    factory = load(spec)
    if not callable(factory) or (hasattr(factory, "training") and not inspect.isclass(factory)):
        raise Refused(
            f"your {spec} is a {_name(type(factory))}, not a factory. Name a function that "
            "returns the model."
        )
    found: Callable[..., Any] = factory
    return found


def _name(kind: type) -> str:
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{package} {kind.__name__}"
