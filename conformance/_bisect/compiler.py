"""Narrowing a finding down to one part of a compiler, with the framework's own bisector.

The adapter's script asks for one trial after another: it prints the variables for it as a line of
JSON, and reads the verdict. Its last line has what it `found`.
"""

import importlib.util
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance._bisect.check import Check
from conformance._bisect.search import Trial
from conformance._core.errors import CannotJudge

_LAST_CHARACTERS = 1500


def find_part(
    check: Check, judge: Callable[[str, dict[str, str]], Trial], scratch: Path
) -> dict[str, Any]:
    """Returns the `first` part that is to blame, or None; its `text`; and if it `is_exact`."""
    spec = (
        check.adapter
        and check.adapter.bisector
        and importlib.util.find_spec(check.adapter.bisector)
    )
    if not spec or not spec.origin:
        raise CannotJudge("--compiler needs a command that compiles with PyTorch.")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (log := scratch / "bisector.txt").open("w") as errors,
        subprocess.Popen([check.python, spec.origin, scratch], stderr=errors, **pipes) as script,
    ):
        for line in script.stdout or ():
            if "found" in (message := json.loads(line)):
                return dict(message["found"])
            print(judge(message["name"], message["variables"]).word, file=script.stdin, flush=True)
    output = log.read_text(errors="replace")[-_LAST_CHARACTERS:]
    raise CannotJudge(f"the framework's bisector failed:\n{output}")
