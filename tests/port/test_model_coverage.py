"""A port conforms only as far as it was judged: lost evidence is never a pass."""

import math
import shutil

import numpy as np
import pytest

from conformance import CannotJudge, assert_conforms
from conformance._port.checks.cuts import Item
from conformance._port.checks.tensors import check_tensor
from conformance._port.files.golden import TrustedTensor
from conformance._port.measure import split_moves
from conformance._port.worker.masks import find_cutoff
from conformance._port.worker.modes import distances
from ports import MODELS, TORCH, assert_sharp, diagnose, factory, place
from support import python_for

SLOW = pytest.mark.slow
ITEM = Item("backward", "layer", "gradient", "mine", "theirs", None)


def test_a_crash_in_float64_is_inconclusive():
    status, document = diagnose("lost_evidence:crashes_in_float64", "lost_evidence:build")
    assert (status, document["verdict"], document["skipped"]) == (2, "inconclusive", [])
    first, *_, last = document["verdicts"]
    assert "did not run to its end" in last["doubt"]
    assert last["coverage"]["backward"]["unjudged"] == first["coverage"]["backward"]["sharp"] > 0


@SLOW
def test_unavailable_in_the_middle_of_a_run_is_no_skip():
    python_for("torch")
    names = ("lost_evidence:unavailable_in_float64", "lost_evidence:build")
    sides = TORCH, factory(names[0]), TORCH, factory(names[1])
    with pytest.raises(CannotJudge, match=r"float64: inconclusive.*no such kernel"):
        assert_conforms(*sides)
    assert "inconclusive" in assert_conforms(*sides, allow_inconclusive=True)
    assert "inconclusive" not in assert_conforms(*sides, dtype="float32")
    assert diagnose(*names, "--allow-inconclusive")[0] == 0


@SLOW
def test_a_framework_that_lacks_float64_is_still_a_skip():
    status, document = diagnose("small_torch:build", "small_torch:build", target="oneflow_static")
    assert_sharp(status, document)
    assert "float64 training graph" in document["skipped"][0]


@pytest.mark.parametrize(
    ("model", "trusted", "cause"),
    [
        ("infinite_with_gain", "infinite", "scaled by 1.001"),
        ("huge_with_gain", "huge", "scaled by 1.001"),
        pytest.param("infinite_elsewhere", "infinite", "its infinities", marks=SLOW),
        pytest.param("huge", "infinite", "its infinities", marks=SLOW),
    ],
)
def test_a_mask_hides_no_fault(model, trusted, cause):
    status, document = diagnose(f"masked:{model}", f"masked:{trusted}")
    assert (status, *place(document)) == (1, "between query and softmax", "forward")
    assert cause in document["findings"][0]["cause"]


@SLOW
@pytest.mark.parametrize("name", ["infinite", "huge", "lowest", "Buffered"])
def test_a_masked_model_is_judged_sharply_live_and_by_its_golden(tmp_path, name):
    model, flags = f"masked:{name}", ("--golden-dir", tmp_path)
    assert_sharp(*diagnose(model, model, *flags, "--update-golden", target="torch_aot"))
    assert_sharp(*diagnose(model, "", *flags))
    if name in ("infinite", "huge"):
        folder = tmp_path / "smoke" / f"masked-{name}"
        folder.rename(f"{folder}_with_gain")
        status, document = diagnose(f"{model}_with_gain", "", *flags)
        assert (status, *place(document)) == (1, "between query and softmax", "forward")


def test_nan_in_the_trusted_model_is_inconclusive():
    status, document = diagnose("masked:Emptied", "masked:Emptied", "--dtype=float32")
    assert (status, document["verdict"]) == (2, "inconclusive")
    assert "output of softmax.0" in document["verdicts"][0]["coverage"]["forward"]["why"]
    assert document["coverage"]["forward"]["unjudged"]


@SLOW
def test_a_layer_with_nan_can_be_judged_with_the_code_around_it():
    assert_sharp(*diagnose("masked:Emptied", "masked:Emptied", "--map=softmax="))


def test_a_closed_gate_hides_no_fault():
    status, document = diagnose("lost_evidence:wrong_behind_the_gate", "lost_evidence:build")
    assert (status, *place(document)) == (1, "branch.weight", "backward")
    assert document["verdicts"][-1]["check"] == "replay"


@SLOW
def test_a_moving_buffer_without_a_pair_is_inconclusive():
    status, document = diagnose("lost_evidence:build", "lost_evidence:Tracking", "--dtype=float32")
    assert (status, document["verdict"]) == (2, "inconclusive")
    assert "the trusted average" in document["verdicts"][-1]["doubt"]


@SLOW
def test_empty_tensors_are_passed_over_live_and_in_a_golden(tmp_path):
    model, flags = "lost_evidence:build", ("--golden-dir", tmp_path)
    assert_sharp(*diagnose(model, model, *flags, "--update-golden"))
    assert_sharp(*diagnose(model, "", *flags))


UNCUT = {"weight": "second.conv.conv.weight", "input": "first."}


@pytest.mark.parametrize(
    ("target", "wrong"),
    [
        pytest.param(x, wrong, marks=() if (x, wrong) == ("paddle_static", "weight") else SLOW)
        for x in ("paddle_static", "paddle_prim", "oneflow_static", "torch_aot", "torch_static")
        for wrong in UNCUT
    ],
)
def test_a_fault_that_only_the_uncut_graph_has_is_placed(released, target, wrong):
    """In that golden a ReLU flips under noise, so its bounds on whole steps are too wide."""
    folder = released[1] / "smoke" / "small_paddle-build"
    folder.rename(folder.with_name(f"uncut_faults-{wrong}_gradient"))
    status, document = diagnose(f"uncut_faults:{wrong}_gradient", "", *released, target=target)
    assert (status, document["verdicts"][-1]["against"]) == (1, "its own eager run")
    where, phase = place(document)
    assert phase == "backward"
    assert where.startswith(UNCUT[wrong])


@SLOW
def test_resnet50_is_judged_sharply_in_a_graph_that_rounds_differently(tmp_path):
    python_for("torch")
    python_for("paddle")
    point, own = "paddle.vision.models:resnet50", {"golden_dir": tmp_path, "dtype": "float32"}
    trusted = TORCH, "torchvision.models:resnet50"
    report = assert_conforms("paddle_prim", point, *trusted, update_golden=True, **own)
    assert "judged sharply: forward, buffers, backward, update" in report
    [folder] = tmp_path.glob("smoke/*")
    folder.rename(folder.with_name("uncut_faults-paddle_resnet50"))
    with pytest.raises(AssertionError, match=r"where +layer3.1.conv2.conv.weight, backward"):
        assert_conforms("paddle_prim", factory("uncut_faults:paddle_resnet50"), **own)


@pytest.fixture
def released(tmp_path):
    """Goldens as the first release wrote them."""
    return "--golden-dir", shutil.copytree(MODELS / "released", tmp_path / "released")


def test_a_released_golden_judges_sharply(released):
    assert_sharp(*diagnose("small_paddle:build", "", *released, target="paddle_static"))


@SLOW
def test_a_released_golden_that_a_mask_drowns_is_inconclusive_until_it_is_written_again(released):
    status, document = diagnose("masked:huge", "", *released)
    assert (status, document["verdict"]) == (2, "inconclusive")
    assert "--update-golden" in document["verdicts"][-1]["doubt"]
    document = diagnose("masked:huge", "masked:huge", *released, "--update-golden")[1]
    assert document["golden"].endswith("replaced")
    assert_sharp(*diagnose("masked:huge", "", *released))


@pytest.mark.parametrize(
    ("elements", "masked"),
    [
        ([1, -2, 0], 0),
        ([3, 20, 100, 500], 0),
        ([100, 200], 0),
        ([1, -2, -1e9], 1),
        ([0, 0, -100], 1),
        ([1, -1e4, -1e9, -math.inf], 3),
        ([-math.inf], 1),
    ],
)
def test_only_elements_beyond_a_gap_are_a_mask(elements, masked):
    x = np.array(elements, np.float32)
    assert (np.abs(x) >= (find_cutoff(x) or math.nan)).sum() == masked


def test_an_allowance_for_kinks_excuses_no_scaling_and_is_not_sharp_where_it_is_needed():
    sketch = np.arange(1.0, 9.0)
    expected = TrustedTensor(sketch, 8.0, np.full(8, 0.1))
    assert check_tensor(ITEM, sketch, expected, 1e-6).resolution < 1e-5
    assert check_tensor(ITEM, 1.001 * sketch, expected, 1e-6).check.excess() > 1
    flipped = check_tensor(ITEM, sketch + 0.05 * (-1) ** sketch, expected, 1e-6)
    assert flipped.check.excess() <= 1
    assert flipped.resolution > 0.001


@pytest.mark.parametrize("spoilt", [math.nan, math.inf])
def test_noise_that_is_not_finite_spoils_no_other_bound(spoilt):
    slope, jumps = split_moves(np.array([1.0, spoilt]), np.array([-1.0, spoilt]))
    assert (slope, *jumps) == (1, 0, math.inf)


def test_a_graph_is_far_from_its_eager_run_if_it_lacks_a_gradient_or_holds_nan():
    ones, nan = np.ones(2), np.full(2, math.nan)
    eager = {"backward:a.weight": ones, "backward:b.weight": ones, "backward:c.weight": nan}
    errors = distances({"backward:b.weight": nan, "backward:c.weight": ones}, eager)
    np.testing.assert_equal(list(map(float, errors.values())), [1, math.inf, math.nan])
