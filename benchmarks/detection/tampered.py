"""An interpreter whose framework has been tampered with, for ``--python``.

Run as ``python tampered.py FRAMEWORK NAME SCRIPT ...``, it plants NAME and then runs SCRIPT.
"""

import gc
import runpy
import shlex
import sys
from pathlib import Path

_CLONE = Path(__file__).resolve().parents[2]


def make_interpreter(folder: Path, python: str, framework: str, name: str) -> Path:
    from benchmarks.detection.controls import CONTROLS

    variables = CONTROLS[name].environment if name in CONTROLS else {}
    words = ["env", *(f"{k}={v}" for k, v in variables.items()), python, __file__]
    path = folder / f"python-{framework}-{name}"
    path.write_text(f'#!/bin/sh\nexec {shlex.join([*words, framework, name])} "$@"\n')
    path.chmod(0o755)
    return path


def _main() -> None:
    framework, name, *arguments = sys.argv[1:]
    sys.path[:1] = [str(_CLONE), str(_CLONE / "adapters")]
    from benchmarks.detection.controls import CONTROLS
    from benchmarks.detection.faults import FAULTS
    from benchmarks.detection.kit import KITS

    gc.disable()  # It would take a fifth of the framework's import.
    if plant := (FAULTS[name] if name in FAULTS else CONTROLS[name]).plant:
        plant(KITS[framework]())
    gc.freeze()
    gc.enable()
    sys.argv = arguments
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
