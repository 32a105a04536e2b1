"""The benchmark of the suite's own cost: what it measures, not how fast that is."""

import sys

import pytest

from benchmarks.overhead.comparisons import Comparisons
from benchmarks.overhead.meter import measure
from conformance._engine.workers.settings import make_settings
from conformance._io.targets import find_target
from support import python_for, sabotaged


def test_memory_counts_a_commands_children():
    child = "import time; x = b'1' * 2**28; time.sleep(2); print('done')"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    cost = measure([sys.executable, "-c", parent])
    assert cost.output == "done\n"
    assert cost.memory_bytes > 2**28


def test_a_failed_command_is_no_measurement():
    with pytest.raises(SystemExit, match="broken"):
        measure([sys.executable, "-c", "raise SystemExit('broken')"])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch_dynamic", "paddle_static"])
def test_the_bare_script_trains_what_the_target_does(tmp_path, target):
    python_for(target.partition("_")[0])
    rows = list(Comparisons(make_settings(), tmp_path, 1).run(find_target(target), "smoke"))
    assert [(row.unit, row.bare > 0) for row in rows] == [("s", True), ("MiB", True)]


@pytest.mark.slow
def test_a_bare_script_that_trains_something_else_is_refused(tmp_path):
    code = """
import torch.nn.functional as F
if any(x.endswith("bare.py") for x in sys.argv):
    F.cross_entropy = lambda *a, real=F.cross_entropy, **k: 2 * real(*a, **k)
"""
    settings = make_settings([f"torch={sabotaged(tmp_path, 'torch', code)}"])
    with pytest.raises(SystemExit, match="does not train what"):
        list(Comparisons(settings, tmp_path, 1).run(find_target("torch_dynamic"), "smoke"))
