import io
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from conformance._core.errors import Skipped
from conformance._core.expectation import compare
from conformance._io.recipes import load_recipe
from conformance._io.runs.run import Run
from conformance._io.targets import all_adapters, find_target
from conformance._runtime.settings import make_settings
from conformance._runtime.worker.channel import read_message, write_message
from conformance._search.client import OperatorClient

CLONE = Path(__file__).resolve().parents[1]
SMOKE = load_recipe("smoke")
COMMAND = [sys.executable, "-m", "conformance"]
PRELUDE = f"import runpy, sys\nsys.path[:1] = [{str(CLONE)!r}, {str(CLONE / 'adapters')!r}]\n"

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
MLP = TINY.replace("[model]", '[model]\nname = "mlp"')
"""For the tests in which the model does not matter."""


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
        return make_settings().interpreter(next(x for x in all_adapters() if x.name == framework))
    except Skipped as reason:
        pytest.skip(str(reason))


def in_framework(framework, script, *arguments):
    # A file, because to_static reads the source.
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print(PRELUDE + script, file=file, flush=True)
        command = [python_for(framework), file.name, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.splitlines()[-1]


def shell_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def sabotaged(folder, framework, code):
    """An interpreter that runs `code` before its script."""
    (folder / "sabotage.py").write_text(
        # As in a worker, the garbage collector rests while the framework is imported.
        f"{PRELUDE}import gc\ngc.disable()\n{code}\ngc.freeze()\ngc.enable()\n"
        "sys.argv = sys.argv[1:]\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')\n"
    )
    body = f'exec "{python_for(framework)}" "{folder}/sabotage.py" "$@"'
    return shell_script(folder / "python", body)


def resident(target, folder, *pythons):
    python_for(target.split("_")[0])
    settings = make_settings(pythons, threads=1)
    return closing(OperatorClient(find_target(target), settings, folder))


def as_sent(message):
    """What the other end of a channel gets."""
    write_message(file := io.BytesIO(), message)
    file.seek(0)
    return read_message(file)


def wrong_when_alone(target, folder, dtype, cases):
    """Run replay's isolated cases as their reproducers would."""
    wrong, where = {}, {"mode": target.partition("_")[2], "device": "cpu"}
    with resident(target, folder) as worker:
        for key, case in cases.items():
            call = case["call"] | where | {"options": case["call"]["options"] | {"dtype": dtype}}
            reply = worker.ask(call, case["inputs"])
            wrong[key] = compare(case["expected"], reply["result"]) if "result" in reply else reply
    return {key: problem for key, problem in wrong.items() if problem}


def changed(run, tensors=None, **info):
    return Run(msgspec.structs.replace(run.info, **info), {**run.tensors, **(tensors or {})})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def one_step(folder, batch_size=4, image_size=33, text=TINY):
    """A recipe that is just large enough to be split."""
    text = text.replace("steps = 2", "steps = 1").replace("size = 2", f"size = {batch_size}")
    (path := folder / "short.toml").write_text(text.replace("33", str(image_size)))
    return path


def diagnosed(folder, target, *flags, fault="", recipe=None):
    """The exit status and the document, with `fault` planted in the framework."""
    framework = target.partition("_")[0]
    python = sabotaged(folder, framework, fault) if fault else python_for(framework)
    own = ("--target", target, "--python", f"{framework}={python}", "--json")
    result = conformance("diagnose", recipe or one_step(folder), *own, *flags)
    return result.returncode, json.loads(result.stdout)
