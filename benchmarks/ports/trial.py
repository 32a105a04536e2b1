"""One port check, through the command line."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import Any


def diagnose(
    target: str,
    functions: Mapping[str, str],
    *flags: object,
    against: str = "torch_dynamic",
    planted: Iterable[str] = (),
    **variables: str,
) -> dict[str, Any]:
    """The JSON result. `functions` are by the keywords of `assert_conforms`."""
    words = [f"--{name.replace('_', '-')}={x}" for name, x in functions.items()]
    words += [f"--against={against}"] * ("against_model" in functions)
    command = [sys.executable, "-m", "conformance", "diagnose", "smoke", f"--target={target}"]
    result = subprocess.run(
        [*command, *words, *map(str, flags), "--threads=1", "--json"],
        env=os.environ | variables | {"PLANTED_SLIPS": " ".join(planted)},
        capture_output=True,
        text=True,
    )
    return dict(json.loads(result.stdout or json.dumps({"error": result.stderr})))
