"""Calling a user's factory, and telling faults of their code from ours."""

import importlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from conformance._core.contract import Arrays, Refused, Setup, Unavailable
from conformance._core.user_model import UserModel

MOST_BATCHES = 16
_MOST_FRAMES = 4
_MOST_CHARACTERS = 600


@contextmanager
def blaming(what: str, fix: str, sure: bool = True) -> Iterator[None]:
    """Turn an exception into a message about the user's code, with their own frames.

    Unless we are `sure`, one that never left our own code is ours. Once their code runs, nothing
    is `Unavailable` any more: that would be a skip.
    """
    try:
        yield
    except Refused:
        raise
    except (Exception, SystemExit) as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if not _is_ours(x.filename)]
        if not frames and not sure and not isinstance(error, Unavailable):
            raise
        frames = [x for x in frames if "-packages" not in x.filename] or frames
        places = (f"\n  {x.filename}:{x.lineno}: {x.line}" for x in frames[-_MOST_FRAMES:])
        text = f"{type(error).__name__}: {str(error).strip()[:_MOST_CHARACTERS]}"
        raise Refused(f"{what} raised {text}{''.join(places)}\n{fix}") from None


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
    source, _, name = spec.rpartition(":")
    # Bytecode would litter the user's folders, and hide an edit made in the same second.
    sys.dont_write_bytecode = True
    fix = f"It must import in {sys.executable}, from {Path.cwd()} or PYTHONPATH."
    with blaming(f"importing your {source}", fix):
        if source.endswith(".py"):
            sys.path.insert(0, str(Path(source).absolute().parent))
        module = _import(source)
    try:
        factory = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise Refused(f"your {module.__file__} has no `{name}`. Correct the name.") from None
    if not callable(factory) or (hasattr(factory, "training") and not inspect.isclass(factory)):
        raise Refused(
            f"your {spec} is a {_name(type(factory))}, not a factory. Name a function that "
            "returns the model."
        )
    found: Callable[..., Any] = factory
    return found


def _import(source: str) -> Any:
    """Two files in different folders may have one name."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    module = importlib.import_module(Path(source).stem)
    if module.__file__ and Path(module.__file__).samefile(source):
        return module
    return SimpleNamespace(**runpy.run_path(source, run_name=module.__name__))


def _name(kind: type) -> str:
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{package} {kind.__name__}"


def _is_ours(file: str) -> bool:
    own = (x for name, x in sys.modules.items() if name.startswith("conformance"))
    library = str(Path(inspect.__file__).parent)
    standard = file.startswith(("<frozen", library)) and "-packages" not in file
    return standard or file in {getattr(module, "__file__", "") for module in own}
