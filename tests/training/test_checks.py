import msgspec
import numpy as np
import pytest

from conformance._core.locations import SHIPPED_GOLDENS
from conformance._core.verdict import Finding
from conformance._io.goldens.divergences import load_divergences
from conformance._report.messages import describe_failure
from conformance._spec.models.resnet50 import RESNET50
from conformance._training.checks.envelope import summary
from conformance._training.checks.golden import check_golden, check_modes
from conformance._training.checks.replay import check_replay
from conformance._training.measure import reference_request, relevant_conventions
from support import SMOKE, changed

LISTED = load_divergences(SHIPPED_GOLDENS)
BIASED = ("biased_running_variance",)


def judge(run, golden):
    bounds = golden.envelopes[run.info.dtype].bounds
    return check_golden(
        run, golden.trajectories.__getitem__, bounds, LISTED, relevant_conventions(SMOKE)
    )


def place(verdict):
    first = verdict.findings[0]
    return first.step, first.phase, first.where


def scaled(run, tensor, index, factor):
    array = run.tensors[tensor].copy()
    array[index] *= factor
    return changed(run, {tensor: array})


def as_paddle(run, version="3.3.1", **info):
    return changed(run, target="paddle_static", versions={"paddle": version}, **info)


@pytest.fixture(scope="module")
def biased(pool):
    return pool.run(reference_request(SMOKE, BIASED))


def test_the_reference_conforms_in_both_precisions(run64, run32, golden):
    assert judge(run64, golden).conforms
    assert judge(run32, golden).conforms


@pytest.mark.parametrize(
    ("tensor", "index", "expected"),
    [
        ("gradients", (1, 40), (1, "backward", RESNET50.parameters[40])),
        ("buffers", (2, 7), (2, "buffers", RESNET50.buffers[7])),
        ("parameters", (1, 3), (0, "update", RESNET50.parameters[3])),
        ("logits", 1, (3, "eval", "logits")),
    ],
)
def test_one_tensor_off_by_a_millionth_fails_meaning(run64, golden, tensor, index, expected):
    assert place(judge(scaled(run64, tensor, index, 1 + 1e-6), golden)) == expected


@pytest.mark.parametrize("factor", [1.001, np.nan, np.inf])
def test_a_wrong_loss_fails_precision(run32, golden, factor):
    losses = [run32.info.losses[0] * factor, *run32.info.losses[1:]]
    verdict = judge(changed(run32, losses=losses), golden)
    assert place(verdict) == (0, "forward", "loss")
    assert ("NaN" in describe_failure(verdict)) == (factor != 1.001)


def test_a_nan_fails_even_where_the_bound_proves_nothing(run32, golden):
    assert judge(scaled(run32, "gradients", (2, 0), 100), golden).conforms
    verdict = judge(scaled(run32, "gradients", (2, 0), np.nan), golden)
    assert place(verdict) == (2, "backward", "conv1.weight")


def test_a_pass_says_which_steps_it_cannot_judge(run64, golden):
    bounds = golden.envelopes["float64"].bounds | {"loss": [1e-9, 0.2, 0.3]}
    text = summary(run64.trajectory, golden.trajectories[()], bounds)
    assert "too noisy to judge: steps from 1 on (loss)" in text


def test_accuracy_must_follow_from_the_logits(run64, golden):
    first, last = run64.info.evaluations
    run = changed(run64, evaluations=[msgspec.structs.replace(first, top5=1.0), last])
    assert place(judge(run, golden)) == (0, "eval", "top-5")


def test_a_listed_divergence_passes_and_is_reported(biased, golden):
    verdict = judge(as_paddle(biased), golden)
    assert verdict.conforms
    assert "biased" in verdict.divergences[0]


def test_a_divergence_does_not_blind_the_check(biased, golden):
    run = scaled(as_paddle(biased), "buffers", (0, 1), 1 + 1e-6)
    assert place(judge(run, golden)) == (0, "buffers", "bn1.running_var")


def test_a_divergence_holds_only_in_its_scope(biased, golden):
    for run in (biased, as_paddle(biased, "4.1"), as_paddle(biased, device="cuda:0")):
        assert place(judge(run, golden)) == (0, "buffers", "bn1.running_var")


def test_a_decomposed_batch_norm_may_be_biased_on_a_gpu_too(biased, golden):
    verdict = judge(changed(as_paddle(biased, device="cuda:0"), target="paddle_cinn"), golden)
    assert verdict.conforms
    assert "biased" in verdict.divergences[0]


def test_a_defect_is_cited_only_for_its_own_cause(run32):
    [entry] = [x for x in LISTED if x.name == "graph_norm_drops_squares"]
    run = changed(run32, target="oneflow_static", versions={"oneflow": "0.9.0"}).info
    for cause, cited in (("one running sum over all gradients", True), ("decay dropped", False)):
        found = Finding(step=0, phase="update", where="fc.bias", error=1, allowed=0, cause=cause)
        assert entry.may_explain(run, found) == cited


def test_replay_says_when_a_divergence_is_listed_for_another_device(run32):
    finding = Finding(step=0, phase="buffers", where="bn1.running_var", error=1, allowed=0)
    conventions = {"biased_running_variance": finding}
    replay = msgspec.structs.replace(run32.info.replay, conventions=conventions)
    verdict = check_replay(as_paddle(run32, device="cuda:0", replay=replay).info, None, LISTED)
    assert verdict.findings == [finding]
    assert "is listed only for cpu. If it holds on cuda:0 too" in verdict.notices[0]


def test_replicas_that_part_fail_the_golden(run32, golden):
    breach = Finding(step=1, phase="update", where="fc.bias", error=1e-9, allowed=0)
    assert judge(changed(run32, breaches=[breach]), golden).findings == [breach]


def test_a_divergence_can_be_limited_to_targets(biased):
    [listed] = (x for x in LISTED if (x.framework, x.name) == ("paddle", "biased_running_variance"))
    entry = msgspec.structs.replace(listed, targets=("paddle_prim",))
    assert not entry.covers(as_paddle(biased).info)
    assert entry.covers(changed(as_paddle(biased), target="paddle_prim").info)


def test_a_divergence_that_no_longer_shows_is_a_notice(run64, golden):
    verdict = judge(as_paddle(run64), golden)
    assert verdict.conforms
    assert not verdict.divergences
    assert "no longer shows" in verdict.notices[0]


def test_modes(run64, biased, golden):
    plain, bounds = golden.trajectories[()], golden.envelopes["float64"].bounds

    def against_dynamic(run, expected=plain):
        return check_modes(run, run64, expected, plain, bounds)

    assert against_dynamic(run64).summary.startswith("bit-identical")
    assert against_dynamic(scaled(run64, "buffers", 0, 1 + 1e-15)).summary.startswith("not bit")
    assert against_dynamic(changed(run64, state_checksum="0")).summary.startswith("not bit")
    assert place(against_dynamic(scaled(run64, "gradients", 1, 1.001))) == (
        1,
        "backward",
        "fc.bias",
    )
    assert not against_dynamic(biased).conforms
    assert against_dynamic(biased, golden.trajectories[BIASED]).conforms
