"""Drives PyTorch's `CompilerBisector` for ``conformance bisect --compiler``.

Its state lies in inductor's cache folder, where every process that compiles finds it.
"""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

_CHANNEL = sys.stdout
_LEFT_OUT = ("eager", "aot_eager_decomp_partition_crossref")
"""The suite refuses the first as uncompiled, and the second only checks shapes."""


class _Undecided(Exception):
    pass


def _send(**message: Any) -> None:
    print(json.dumps(message), file=_CHANNEL, flush=True)


def _verdict(name: str, **variables: str) -> str:
    _send(name=name, variables={"TORCHINDUCTOR_CACHE_DIR": _cache()} | variables)
    return input()


def _cache() -> str:
    return str(Path(sys.argv[1], "inductor"))


def _passes(bisector: Any) -> bool:
    backend, part = bisector.get_backend(), bisector.get_subsystem()
    state = bisector.get_run_state(backend, part) if part else None
    name = f"{backend}, trying {part}" if part else backend
    if state == "find_max_bounds":
        name = f"{backend}, counting its {part}"
    elif state == "bisect":
        name = f"{backend}, {part} up to {sum(bisector.get_bisect_range(backend, part)) // 2}"
    # A dry run may add files to a cache, but not change those that are there.
    for path in Path(bisector.get_dir()).glob("*/*_debug_info.txt"):
        path.unlink()
    variables = {"TORCH_BISECT_BACKEND": backend, "TORCH_BISECT_SUBSYSTEM": part or ""}
    # Inductor as it is has been tried, and the counting must meet the finding again.
    verdict = "differs" if name == "inductor" else _verdict(name, **variables)
    if state in ("find_max_bounds", "bisect") and verdict == "skipped":
        raise _Undecided(f"it is among the {part} of {backend}, but `{name}` cannot be judged")
    if state == "find_max_bounds":
        if verdict != "differs":
            raise _Undecided("the finding does not repeat")
        # One more than was counted: the search ends there if another process has more of them.
        bisector.update_bisect_range(
            backend, part, 0, bisector.get_bisect_range(backend, part)[1] + 1
        )
    # What cannot be judged neither accuses a back end nor excuses a part.
    return verdict != "differs" if not part else verdict in ("conforms", "moved")


def _find() -> tuple[str | None, str, bool]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _cache()
    from torch._inductor.compiler_bisector import BACKENDS, CompilerBisector

    if _verdict("as it is") != "differs":
        return None, "the command has no finding to bisect", False
    for name in _LEFT_OUT:
        BACKENDS.pop(name, None)
    CompilerBisector.in_process_cache = _cache()
    try:
        found = CompilerBisector.do_bisect(lambda: _passes(CompilerBisector))
    except _Undecided as reason:
        return None, str(reason), False
    backend, part, call = found.backend, found.subsystem, found.debug_info
    if backend == "aot_eager":
        return None, "it differs without inductor too, under aot_eager", False
    if not part:
        return backend, f"it first differs under {backend}, and no single part is to blame", False
    if not call:
        return part, f"it is among the {part} of {backend}. Narrow the command to one run", False
    if call == part:
        return (
            part,
            f"it goes away if {backend}'s setting {part.partition('_')[2]} is changed",
            True,
        )
    text = f"it begins with `{call}`, number {found.bisect_number} of {backend}'s {part}"
    return f"{part}: {call}", text, True


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        _send(found=dict(zip(("first", "text", "is_exact"), _find(), strict=True)))
