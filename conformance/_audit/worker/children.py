"""Putting the audit into the Python processes that a script or its launcher starts.

Those that a library starts for itself, such as a loader's or a compiler's workers, are left alone.
"""

import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

_LAUNCHERS = re.compile("launch|spawn|elastic")
"""In the name of the module that starts the process."""
_WITH_A_VALUE = ("-W", "-X")
Rewrite = Callable[[list[str]], list[str] | None]
"""From what follows ``python`` and its flags to what runs that under the audit."""


def is_meant_to_train() -> bool:
    """Of a process that is being started now."""
    for frame, _ in traceback.walk_stack(None):
        name = str(frame.f_globals.get("__name__"))
        package = name.partition(".")[0]
        if name == "__main__" and (spec := frame.f_globals.get("__spec__")):
            name = spec.name
        if package not in sys.stdlib_module_names and not package.startswith("conformance"):
            return "-packages" not in frame.f_code.co_filename or bool(_LAUNCHERS.search(name))
    return True


def follow_starts(module: str, rewrite: Rewrite) -> None:
    """In one of `STARTERS`, which has been imported."""
    STARTERS[module](sys.modules[module], rewrite)


def _in_subprocess(module: Any, rewrite: Rewrite) -> None:
    original = module.Popen.__init__

    @wraps(original)
    def start(self: Any, args: Any, *more: Any, **options: Any) -> None:
        if isinstance(args, list | tuple) and not options.get("shell"):
            args = _rewritten(args, options.get("env"), rewrite)
        original(self, args, *more, **options)

    module.Popen.__init__ = start


def _in_multiprocessing(module: Any, rewrite: Rewrite) -> None:
    original = module.spawnv_passfds

    @wraps(original)
    def spawn(path: Any, args: Any, descriptors: Any) -> Any:
        is_tracker = any("resource_tracker" in str(x) for x in args)
        return original(path, args if is_tracker else _rewritten(args, None, rewrite), descriptors)

    module.spawnv_passfds = spawn


STARTERS = {"subprocess": _in_subprocess, "multiprocessing.util": _in_multiprocessing}


def _rewritten(args: Sequence[Any], environment: Mapping[str, str] | None, rewrite: Rewrite) -> Any:
    if not args or not all(isinstance(x, str | bytes | os.PathLike) for x in args):
        return args
    python, *words = map(os.fsdecode, args)
    if not _is_this_python(python, environment):
        return args
    count = 0
    while words[count:] and re.fullmatch(r"-[bBdEIOPqsSuv]+|-[WX].*", words[count]):
        count += 2 if words[count] in _WITH_A_VALUE else 1
    flags, command = words[:count], words[count:]
    is_program = command and (command[0] in ("-m", "-c") or not command[0].startswith("-"))
    audited = rewrite(command) if is_program and "-S" not in flags else None
    return [python, *flags, *audited] if audited else args


def _is_this_python(word: str, environment: Mapping[str, str] | None) -> bool:
    """By its folder too, since the interpreters of all virtual environments are one file."""
    path = shutil.which(word, path=os.pathsep.join(os.get_exec_path(environment)))
    if not path or os.path.dirname(os.path.abspath(path)) != os.path.dirname(sys.executable):
        return False
    return os.path.samefile(path, sys.executable)


def after_target(finish: Callable[[int], None]) -> None:
    """In a fork. `multiprocessing` ends that without returning to the script."""
    if module := sys.modules.get("multiprocessing.process"):
        original = module.BaseProcess._bootstrap

        def bootstrap(*args: Any, **kwargs: Any) -> Any:
            finish(status := original(*args, **kwargs))
            return status

        module.BaseProcess._bootstrap = bootstrap
