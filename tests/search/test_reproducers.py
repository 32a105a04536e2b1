"""Scripts cut from each adapter's operator modules."""

import subprocess

import pytest

from conformance._io.reproducers.folder import Reproducer
from conformance._io.targets import find_target
from conformance._search.example import Example
from conformance._spec.operators import all_operators
from support import python_for


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv2d", "adamw", "schedule", "initialiser"])
@pytest.mark.parametrize(
    "target", ["torch_aot", "paddle_static", "paddle_program", "oneflow_static"]
)
def test_a_script_runs_alone_in_the_mode_of_its_target(tmp_path, target, name):
    known, operator = find_target(target), all_operators()[name]
    example = Example(operator, operator.simplest)
    call = example.call(known.spec.mode, "cpu")
    script = Reproducer("", call, example.inputs, example.expected()).write(known.adapter, tmp_path)
    assert "conformance" not in script.read_text()
    command = [python_for(known.adapter.name), script]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "agrees" in result.stdout
