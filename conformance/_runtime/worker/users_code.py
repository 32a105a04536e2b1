"""Finding what a user names as FILE.py:NAME or MODULE:NAME, and telling their faults from ours."""

import importlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from conformance._core.contract import Refused, Unavailable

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


def load(spec: str) -> Any:
    source, _, name = spec.rpartition(":")
    # Bytecode would litter the user's folders, and hide an edit made in the same second.
    sys.dont_write_bytecode = True
    fix = f"It must import in {sys.executable}, from {Path.cwd()} or PYTHONPATH."
    with blaming(f"importing your {source}", fix):
        if source.endswith(".py"):
            sys.path.insert(0, str(Path(source).absolute().parent))
        module = _import(source)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise Refused(f"your {module.__file__} has no `{name}`. Correct the name.") from None


def _import(source: str) -> Any:
    """Two files in different folders may have one name."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    if Path(getattr(main := sys.modules["__main__"], "__file__", "")) == Path(source).absolute():
        return main
    module = importlib.import_module(Path(source).stem)
    if module.__file__ and Path(module.__file__).samefile(source):
        return module
    return SimpleNamespace(**runpy.run_path(source, run_name=module.__name__))


def _is_ours(file: str) -> bool:
    own = (x for name, x in sys.modules.items() if name.startswith("conformance"))
    library = str(Path(inspect.__file__).parent)
    standard = file.startswith(("<frozen", library)) and "-packages" not in file
    return standard or file in {getattr(module, "__file__", "") for module in own}
