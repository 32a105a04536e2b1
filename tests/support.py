import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from conformance._errors import Skipped
from conformance._recipes import load_recipe
from conformance._runs.run import Run
from conformance._targets import find_target
from conformance._workers.settings import make_settings

CLONE = Path(__file__).resolve().parents[1]
SMOKE = load_recipe("smoke")
COMMAND = [sys.executable, "-m", "conformance"]

TINY = """\
steps = 2
[model]
classes = 10
[data]
batch_size = 2
image_size = 33
[optimizer]
learning_rate = 0.01
momentum = 0.9
weight_decay = 1e-4
"""


def conformance(*arguments, cwd=CLONE, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=900,
    )


def python_for(framework):
    try:
        return make_settings().interpreter(find_target(f"{framework}_dynamic").adapter)
    except Skipped as reason:
        pytest.skip(str(reason))


def shell_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def changed(run, tensors=None, **info):
    return Run(msgspec.structs.replace(run.info, **info), {**run.tensors, **(tensors or {})})


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}
