"""Comparing recorded steps, on made-up records."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from conformance._audit.steps.against import judge_against
from conformance._audit.steps.noise import measure_noise
from conformance._audit.steps.ranks import judge_ranks
from conformance._audit.summary import Summary, of_ranks
from conformance._audit.worker.recording.record import WIDE, Step, apparent_dtype, padded, sketch
from conformance._audit.worker.recording.weights import Held, match
from conformance._core.coverage import Covered
from conformance._core.errors import CannotJudge
from conformance._core.verdict import AuditFinding
from conformance._spec.precision import shorten


def drawn(seed, scale=1.0):
    return scale * np.random.default_rng(seed).normal(size=200)


WEIGHTS, GRADIENTS = {"a": drawn(0), "b": drawn(1)}, {"a": drawn(2), "b": drawn(3)}


def step(gradients=GRADIENTS, update=lambda x: 0.1 * x, **more):
    new = {k: x - update(gradients[k]) for k, x in WEIGHTS.items()}
    own = Step(
        0,
        sizes=dict.fromkeys(WEIGHTS, 200),
        sharing=dict.fromkeys(WEIGHTS, "replicated"),
        aliases={k: k for k in WEIGHTS},
        parts=[gradients],
        losses=[1.0],
        draws=[0, 0],
        has_optimizer=True,
        **dict.fromkeys(("weights", "old"), WEIGHTS),
        **dict.fromkeys(("summed", "ready", "applied", "gradient"), gradients),
        **dict.fromkeys(("new", "updated"), new),
    )
    return replace(own, **more)


def noisy(size, seed):
    return {k: x + drawn([seed, ord(k)], size) for k, x in GRADIENTS.items()}


def against(script, probes=(), trusted=None):
    trusted = trusted or step()
    runs = [measure_noise([x], [trusted], "float32") for x in probes]
    return judge_against([[script]], [trusted], runs, ["float32"], 1, "other")


def word(found):
    sharp = all(x.is_sharp for x in found.coverage.values())
    return "differs" if found.findings else "conforms" if sharp else "inconclusive"


def probes(size, count=6, **more):
    return [step(noisy(size, 10 + i), **more) for i in range(count)]


def test_runs_that_agree_need_no_noise():
    found = against(step(noisy(1e-6, 0)))
    assert (word(found), found.wanted) == ("conforms", "")


def test_nothing_differs_until_noise_has_been_measured():
    found = against(step(noisy(1e-2, 0)))
    assert (word(found), found.wanted) == ("inconclusive", "rounding")


@pytest.mark.parametrize(
    ("error", "noise", "expected"),
    [(1e-2, 1e-5, "differs"), (1e-2, 1e-2, "inconclusive"), (1e-4, 1e-2, "conforms")],
)
def test_a_difference_is_held_to_the_measured_noise(error, noise, expected):
    assert word(against(step(noisy(error, 0)), probes(noise))) == expected


def test_a_difference_without_a_cause_gets_more_runs():
    assert against(step(noisy(1e-2, 0)), probes(1e-5, 2)).wanted == "rounding"
    assert against(step({k: 2 * x for k, x in GRADIENTS.items()}), probes(1e-5, 2)).wanted == ""


def test_the_first_parameter_that_parts_is_named():
    [finding] = against(step(GRADIENTS | {"b": 1.001 * GRADIENTS["b"]}), probes(1e-5)).findings
    assert (finding.where, finding.phase) == ("b", "backward")
    assert "1.001 times" in finding.cause


def test_a_gradient_that_is_not_finite_differs():
    [finding] = against(step(GRADIENTS | {"b": np.nan * drawn(0)}), probes(1e-5)).findings
    assert "not finite" in finding.cause


def test_adam_may_blow_up_a_gradient_that_is_all_rounding():
    def run(seed, size=1e-9):
        return step(GRADIENTS | {"b": drawn(seed, size)}, np.sign)

    others = [run(10 + i) for i in range(6)]
    assert word(against(run(5), others, run(6))) == "conforms"
    assert word(against(run(5, 1e-2), others, run(6))) == "differs"


def test_other_random_numbers_are_no_evidence():
    script, trusted = step(noisy(0.3, 0), draws=[0, 1]), step(draws=[0, 2])
    found = against(script, probes(1e-5, 2), trusted)
    assert (word(found), found.wanted) == ("inconclusive", "draws")
    assert word(against(script, probes(0.3, reseeded=True), trusted)) == "inconclusive"
    assert word(against(script, probes(1e-5), step())) == "inconclusive"
    assert word(against(script, probes(1e-5), step(draws=[0, 1]))) == "differs"


def test_a_layer_dropped_at_random_is_no_evidence():
    script = step(GRADIENTS | {"b": np.zeros(200)})
    assert word(against(script, probes(1e-5))) == "differs"
    assert word(against(replace(script, draws=[0, 1]), probes(1e-5))) == "inconclusive"


def test_settings_that_do_not_show_yet_leave_a_doubt():
    script, trusted = (step(settings={"a": {"name": "sgd", "momentum": x}}) for x in (0.8, 0.9))
    assert "momentum is 0.8" in against(script, trusted=trusted).coverage["update"].why


@pytest.mark.parametrize(
    ("script", "trusted", "why"),
    [
        (step(weights=GRADIENTS), step(), "was changed"),
        (step(overflows=1), step(), "loss scaling"),
        (step(aliases={}), step(), "did not get"),
        (step(), step(GRADIENTS | {"a": np.inf * drawn(0)}), "not finite"),
        (step(update=np.zeros_like), step(update=np.zeros_like), "no weight moved"),
    ],
)
def test_steps_that_say_nothing_are_inconclusive(script, trusted, why):
    found = against(script, trusted=trusted)
    assert word(found) == "inconclusive"
    assert why in " ".join(x.why for x in found.coverage.values())


OWN = [GRADIENTS, {"a": drawn(4), "b": drawn(5)}]
MEAN = {k: (OWN[0][k] + OWN[1][k]) / 2 for k in WEIGHTS}


def ranks(gradients=MEAN, second=None, **more):
    first, other = (replace(step(gradients, parts=[x]), **more) for x in OWN)
    return judge_ranks([[first, replace(other, **second or {})]], 2, 1)


def test_ranks_that_apply_the_mean_conform():
    assert word(ranks()) == "conforms"


@pytest.mark.parametrize(
    ("found", "phase"),
    [
        (ranks(second={"weights": GRADIENTS}), "forward"),
        (ranks(OWN[0]), "backward"),
        (ranks({k: x + drawn(9, 1e-4) for k, x in MEAN.items()}), "backward"),
        (ranks(second={"applied": GRADIENTS}), "backward"),
        (ranks(second={"updated": WEIGHTS}), "update"),
    ],
)
def test_ranks_that_part_are_found(found, phase):
    assert [x.phase for x in found.findings] == [phase]


def test_a_sum_over_ranks_may_be_meant_only_if_the_loss_was_scaled():
    total = {k: 2 * x for k, x in MEAN.items()}
    assert word(ranks(total)) == "differs"
    assert word(ranks(total, loss_is_scaled=True)) == "inconclusive"


def test_a_script_may_scale_the_mean_afterwards():
    assert word(ranks({k: x / 37 for k, x in MEAN.items()}, summed=MEAN)) == "conforms"


def test_what_ranks_do_not_show_is_inconclusive():
    assert word(ranks(parts=[])) == "inconclusive"
    assert word(ranks(sharing=dict.fromkeys(WEIGHTS, "other"))) == "inconclusive"
    assert word(judge_ranks([], 2, 1)) == "inconclusive"


def test_summaries_of_ranks_are_merged():
    finding = AuditFinding(step=0, phase="forward", where="a", error=1, allowed=0)
    loose = {"forward": Covered(loose=1, why="rank 1's")}
    first = Summary(steps=3, ending="ended", stopped=True, coverage={"forward": Covered(sharp=1)})
    second = partial(Summary, rank=1, ranks=2, ending="raised")
    whole = of_ranks([first, second(steps=3, findings=[finding], coverage=loose)])
    assert (whole.findings[0].context, whole.coverage["forward"].why) == ("rank 1", "rank 1's")
    assert whole.ended_well
    assert of_ranks([first, second(steps=2)]).ending == "raised on rank 1"


def test_a_sketch_shows_any_one_element_and_adds_up_over_shards():
    values = np.random.default_rng(0).normal(size=(50, 300))
    for place in ((0, 0), (17, 123), (49, 299)):
        one = np.zeros_like(values)
        one[place] = 1
        assert 0.5 <= np.linalg.norm(sketch(one, WIDE)) <= 1.5
    shards = (padded(values[i : i + 30], (values.shape, (i, 0))) for i in (0, 30))
    assert np.allclose(sum(sketch(x, WIDE) for x in shards), sketch(values, WIDE))


def test_a_gradient_shows_the_precision_that_it_was_computed_in():
    values = drawn(0).astype("float32")
    assert apparent_dtype(values) == apparent_dtype(np.arange(64, dtype="float32")) == "float32"
    assert apparent_dtype(values.astype("float16").astype("float32")) == "float16"
    assert apparent_dtype(shorten(values, 16, True).astype("float32")) == "bfloat16"


def model(*names, size=2):
    return {k: Held(np.zeros(size), "frozen" if "teacher" in k else "trained") for k in names}


def test_parameters_are_matched_by_name_under_any_prefix_and_else_by_order():
    wrapped = model("teacher.q", "module.net.k", "module.net.q")
    assert match(wrapped, model("q", "k")) == ({"module.net.k": "k", "module.net.q": "q"}, False)
    assert match(model("x", "y"), model("q", "k")) == ({"x": "q", "y": "k"}, True)
    assert match(model("k", "x", "q"), model("q", "y", "k"))[0] == {"k": "k", "x": "y", "q": "q"}
    with pytest.raises(CannotJudge, match=r"script has q \[2\]; only the trusted .* q \[3\]"):
        match(model("q"), model("q", size=3))


def test_a_factor_is_found_in_a_step_that_recorded_no_loss():
    own = replace(step({k: 2 * x for k, x in GRADIENTS.items()}), losses=[])
    assert "2 times" in against(own, probes(1e-5)).findings[0].cause
