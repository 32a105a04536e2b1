"""Running a script in this process as ``python`` would, whatever the audit has imported."""

import builtins
import os
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import (
    BuiltinImporter,
    FrozenImporter,
    PathFinder,
    SourceFileLoader,
    SourcelessFileLoader,
)
from types import ModuleType
from typing import Any

_STANDARD = os.path.dirname(os.__file__)
_REPLACED = sys.modules["__main__"]
"""Its functions are still running."""
AS_TYPED: dict[str, str] = {}
"""The script's name on the command line, by the absolute path that its code carries."""


def run_main(command: Sequence[str], is_quiet: Callable[[], bool]) -> tuple[str, int]:
    """Run what would follow ``python``. Returns how it ended, in words and as an exit status.

    An uncaught error is printed, unless it `is_quiet` by then.
    """
    try:
        _run(*command)
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
            return "exited with status 1", 1
        return f"exited with status {int(stop.code or 0)}", int(stop.code or 0)
    except BaseException as error:
        start = error.__traceback__
        while start and start.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            start = start.tb_next
        if not is_quiet():
            _print_uncaught(error.with_traceback(start))
        last = traceback.format_exception_only(error)[-1]
        return f"raised {last.strip()}".splitlines()[0], 1
    return "ended", 0


def _run(first: str, *rest: str) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.orig_argv[1:] = first, *rest
    run_module: Any = vars(runpy)["_run_module_as_main"]
    path = os.path.join(os.getcwd(), first)
    sys.argv[:] = first, *rest[first in ("-m", "-c") :]
    if first == "-c":
        _search_first("")
        exec(compile(rest[0], "<string>", "exec", dont_inherit=True), vars(main))
    elif first == "-m":
        _search_first(os.getcwd())
        run_module(rest[0])
    elif pkgutil.get_importer(path):  # A folder or a zip file.
        _search_first(path, always=True)
        run_module("__main__", alter_argv=False)
    else:
        _search_first(os.path.dirname(os.path.realpath(path)))
        AS_TYPED[path] = first
        exec(_load(main, path), vars(main))


def _load(main: ModuleType, path: str) -> Any:
    kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
    loader = kind("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    if kind is SourcelessFileLoader:
        return loader.get_code("__main__")
    return compile(loader.get_data(path), path, "exec", dont_inherit=True)


def _search_first(folder: str, always: bool = False) -> None:
    if always or not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)
    _forget_shadowed()


def _print_uncaught(error: BaseException) -> None:
    """Through the script's own hook, which may save a checkpoint."""
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except BaseException:
        traceback.print_exc()


@contextmanager
def standard_library_first() -> Iterator[None]:
    """For the audit's own imports: the script may have a ``secrets.py`` or a ``profile.py``."""
    names = {name for name in _standard_names() if not _is_standard(sys.modules[name])}
    scripts = _remove_modules(names)
    standard = [x for x in sys.path if x in (_STANDARD, os.path.join(_STANDARD, "lib-dynload"))]
    sys.path[:0] = standard
    try:
        yield
    finally:
        for folder in standard:
            sys.path.remove(folder)
        _forget_shadowed()
        sys.modules.update(scripts)


def _forget_shadowed() -> None:
    """Let the script's own modules win over standard ones that only the audit has imported."""
    loaded = list(sys.modules)
    # `site` is the last module that the interpreter itself imports.
    at_start = loaded[: loaded.index("site")] if "site" in loaded else []
    names = (x for x in _standard_names() if x not in at_start and _is_standard(sys.modules[x]))
    _remove_modules({name for name in names if _is_shadowed(name)})


def _standard_names() -> list[str]:
    return [name for name in list(sys.modules) if name in sys.stdlib_module_names]


def _is_standard(module: ModuleType) -> bool:
    return (getattr(module, "__file__", None) or _STANDARD).startswith(_STANDARD)


def _is_shadowed(name: str) -> bool:
    if BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name):
        return False
    spec = PathFinder.find_spec(name)
    return bool(spec and spec.origin and not spec.origin.startswith(_STANDARD))


def _remove_modules(names: set[str]) -> dict[str, ModuleType]:
    """With their submodules."""
    return {x: sys.modules.pop(x) for x in list(sys.modules) if x.partition(".")[0] in names}
