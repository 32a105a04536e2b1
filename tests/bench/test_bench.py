"""`conformance bench` and `--trace`, on the real frameworks. No test depends on a speed."""

import json
from statistics import median

import pytest

from conformance._bench.workloads import SUBGRAPHS
from support import conformance, one_step, python_for, sabotaged

BRIEF = ("--warm-up", 1, "--repeats", 3, "--json")
WRONG_CONVOLUTION = """
import paddle.nn.functional as F
for module, name in ((F, "conv2d"), (F.conv, "_conv_nd")):
    def scaled(*a, real=getattr(module, name), **k):
        return real(*a, **k) * 1.01
    setattr(module, name, scaled)
"""


def benched(*arguments, targets):
    for target in targets:
        python_for(target.partition("_")[0])
    result = conformance("bench", *arguments, *(f"--target={x}" for x in targets), *BRIEF)
    return result.returncode, json.loads(result.stdout)


def spans(path, process, kind):
    events = json.loads(path.read_text())["traceEvents"]
    pid = next(x["pid"] for x in events if x.get("args") == {"name": process})
    return [x for x in events if x["pid"] == pid and x.get("cat") == kind]


@pytest.mark.slow
def test_steps_of_two_modes_are_timed_profiled_traced_and_reported(tmp_path, view):
    targets, trace = ("paddle_dynamic", "paddle_static"), tmp_path / "trace.json"
    files = ("--html", tmp_path / "speed.html", "--trace", trace)
    status, found = benched(one_step(tmp_path), "--only", "steps", *files, targets=targets)
    assert (status, found["not_timed"]) == (0, [])
    timings = {(x["target"], x["workload"]): x for x in found["timings"]}
    assert set(timings) == {(x, workload) for x in targets for workload in ("train", "eval")}
    for (_, workload), own in timings.items():
        first = timings["paddle_dynamic", workload]
        assert (len(own["samples"]), own["warm_up"]) == (3, 1)
        assert own["median_seconds"] == pytest.approx(median(own["samples"]))
        assert own["ratio"] == pytest.approx(own["median_seconds"] / first["median_seconds"])
        assert own["peak_memory_bytes"] > 4 * 23e6, "the parameters alone take that"
        calls = {x["name"]: x["calls"] for x in own["operators"]}
        assert calls["conv2d"] == 53
        assert ("conv2d_grad" in calls) == (workload == "train")
    phases = {x["name"] for x in spans(trace, "paddle_dynamic", "phase")}
    assert phases == {"prepare", "run", "update", "sync"}
    page = view(tmp_path / "speed.html")
    assert "paddle_static" in page.inner_text("table.speed")


def test_what_is_wrong_is_not_timed(tmp_path):
    python = sabotaged(tmp_path, "paddle", WRONG_CONVOLUTION)
    flags = ("--only", "eval", "--only", "conv", "--only", "norm_inference", "--batch-size", 2)
    status, found = benched(
        one_step(tmp_path), *flags, f"--python=paddle={python}", targets=["paddle_dynamic"]
    )
    assert status == 1
    assert [x["workload"] for x in found["timings"]] == ["norm_inference"]
    step, subgraph = found["not_timed"]
    assert (step["status"], step["findings"][0]["where"]) == ("differs", "conv1")
    assert (subgraph["status"], subgraph["workload"]) == ("differs", "conv")


def test_a_subgraph_is_timed_fused_and_unfused_and_is_its_own_baseline(tmp_path):
    flags = ("--only", "norm_inference", "--batch-size", 2)
    status, found = benched(*flags, targets=["oneflow_static"])
    assert status == 0
    assert [x["variant"] for x in found["timings"]] == ["unfused", "fused"]
    for own in found["timings"]:
        own |= {"median_seconds": 1e6, "quartile_seconds": [1e6, 1e6]}
    (tmp_path / "before.json").write_text(json.dumps(found))
    again = conformance(
        "bench", *flags, "--target=oneflow_static", "--baseline", tmp_path / "before.json"
    )
    assert (again.returncode, again.stdout.count("faster, -100%")) == (0, 2)


def test_nothing_timed_is_not_a_pass():
    result = conformance("bench", "--only", "conv", "--target", "reference")
    assert result.returncode == 2
    assert "names no `operators`" in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--seconds", "nan"), "--seconds must be above zero"),
        (("--batch-size", 257), "Add --only steps"),
        (("--baseline", "absent.json"), "absent.json"),
        (("--trace-every", 2), "--trace"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    result = conformance("bench", "--target", "reference", *flags)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("target", "operator"),
    [
        ("torch_dynamic", "aten::convolution"),
        pytest.param("paddle_static", "conv2d", marks=pytest.mark.slow),
        pytest.param("oneflow_dynamic", None, marks=pytest.mark.slow),
    ],
)
def test_a_run_traces_every_nth_step(tmp_path, run64, target, operator):
    python_for(target.partition("_")[0])
    trace = tmp_path / "trace.json"
    flags = ("--out", tmp_path / "runs", "--trace", trace, "--trace-every", 2, "--json")
    result = conformance("run", "smoke", "--target", target, *flags)
    assert result.returncode == 0
    assert json.loads(result.stdout)["runs"][0]["losses"][0] == pytest.approx(
        run64.info.losses[0], rel=1e-4
    )
    steps = spans(trace, target, "step")
    assert [x["name"] for x in steps] == ["step 0", "step 2"]
    assert {"prepare", "run", "sync"} <= {x["name"] for x in spans(trace, target, "phase")}
    starts = [x["ts"] for x in spans(trace, target, "framework") if x["name"] == operator]
    for step in steps:
        inside = sum(step["ts"] <= x <= step["ts"] + step["dur"] for x in starts)
        assert inside == (53 if operator else 0)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "paddle", "oneflow"])
def test_every_subgraph_is_timed_in_both_modes(framework):
    targets = [f"{framework}_dynamic", f"{framework}_static"]
    status, found = benched("--only", "subgraphs", "--batch-size", 2, targets=targets)
    assert (status, found["not_timed"]) == (0, [])
    timed = {(x["target"], x["workload"]) for x in found["timings"]}
    assert timed == {(target, name) for target in targets for name in SUBGRAPHS}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("chainer_dynamic", ()),
        ("onnx_static", ()),
        ("tvm_fused", ()),
        ("torch_dynamic", ("--ranks", 2)),
        ("torch_dynamic", ("--precision", "bfloat16")),
        ("paddle_dynamic", ("--channels-last",)),
    ],
)
def test_other_back_ends_and_axes_are_timed_and_profiled(tmp_path, target, flags):
    status, found = benched(one_step(tmp_path), "--only", "train", *flags, targets=[target])
    assert status == 0
    assert any("conv" in x["name"].lower() for x in found["timings"][0]["operators"])
