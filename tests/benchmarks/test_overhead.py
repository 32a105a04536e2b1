"""The benchmark of the suite's own cost: what it measures, not how fast that is."""

import sys

import pytest

from benchmarks.overhead.comparisons import Comparisons
from benchmarks.overhead.growth import _rows
from benchmarks.overhead.meter import Cost, measure, seconds_until
from conformance._io.targets import find_target
from conformance._runtime.settings import make_settings
from support import python_for, sabotaged


def test_memory_counts_a_commands_children():
    child = "import time; x = b'1' * 2**28; time.sleep(2); print('done')"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    cost = measure([sys.executable, "-c", parent])
    assert cost.output == "done\n"
    assert cost.memory_bytes > cost.largest_bytes > 2**28


def test_a_failed_command_is_no_measurement():
    with pytest.raises(SystemExit, match="broken"):
        measure([sys.executable, "-c", "raise SystemExit('broken')"])


def test_the_wait_for_a_first_verdict_ends_with_it_and_needs_one():
    assert seconds_until([sys.executable, "-c", "import signal; print(1); signal.pause()"], "1") > 0
    with pytest.raises(SystemExit, match="never printed PASSED"):
        seconds_until([sys.executable, "-c", "print('FAILED')"], "PASSED")


def test_a_cost_that_grows_faster_than_the_work_is_a_miss():
    rows = _rows("it", lambda steps, depth: Cost(steps**2 * depth, 0, "", 2**20 * depth))
    assert [x.what for x in rows if x.figure > x.limit] == ["it at ten times the steps, time"]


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
