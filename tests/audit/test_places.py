"""Putting shards, activations and collectives together, on made-up values."""

import numpy as np
import pytest

from conformance._audit.steps.activations import compare, first_module, joined
from conformance._audit.steps.assembly import stages
from conformance._audit.steps.batches import describe_other_batch
from conformance._audit.steps.collectives import judge_collectives
from conformance._audit.worker.recording.moments import moments_of
from conformance._audit.worker.recording.places import find_places
from conformance._audit.worker.recording.record import Step
from conformance._audit.worker.recording.weights import Held, module_pairs
from conformance._core.errors import CannotJudge

RANDOM = np.random.default_rng(0)
WEIGHT, OTHER, ROWS = (RANDOM.normal(size=shape) for shape in ((12, 5), (12, 5), (2, 24, 200)))


def model(**tensors):
    return {k.replace("_", "."): Held(x, "trained") for k, x in tensors.items()}


def test_a_shard_is_found_by_its_values_and_its_bias_follows():
    fused = [2, 3, 6, 7, 10, 11]
    mine = model(qkv_weight=WEIGHT[fused], qkv_bias=np.zeros(6))
    places = find_places(mine, model(qkv_weight=WEIGHT, qkv_bias=np.zeros(12)), 0, 2)
    assert [(list(x.indices), x.is_guess) for x in places.values()] == [(fused, False)] * 2
    assert np.array_equal(places["qkv.weight"].padded(WEIGHT[fused])[fused], WEIGHT[fused])


def test_without_shared_values_consecutive_ranks_are_guessed_to_hold_consecutive_parts():
    [place] = find_places(model(w=OTHER[:6]), model(w=WEIGHT), 3, 4).values()
    assert (list(place.indices), place.is_guess) == ([6, 7, 8, 9, 10, 11], True)
    [uneven] = find_places(model(w=OTHER[:, :2]), model(w=WEIGHT), 1, 2).values()
    assert (uneven.axis, list(uneven.indices)) == (1, [3, 4])


def test_a_stage_that_numbers_its_layers_anew_is_found():
    theirs = model(h_0_w=WEIGHT, h_0_norm=np.ones(5), h_1_w=OTHER, h_1_norm=np.ones(5))
    places = find_places(model(h_0_w=OTHER, h_0_norm=np.ones(5)), theirs, 1, 2)
    assert {k: x.name for k, x in places.items()} == {"h.0.w": "h.1.w", "h.0.norm": "h.1.norm"}


def test_a_parameter_without_a_place_is_refused():
    with pytest.raises(CannotJudge, match=r"rank 0 has parameters .* w \[5, 3\]"):
        find_places(model(w=OTHER[:5, :3]), model(w=WEIGHT), 0, 2)


def test_a_module_is_paired_only_with_one_of_the_same_parameters():
    paired = module_pairs({"h.0.up.w": "h.1.up.w"}, ["h.0.up.w", "h.1.up.w"])
    assert list(map(paired, ("h.0", "h.0.act", "h", ""))) == ["h.1", "h.1.act", None, None]


def test_stages_are_counted_within_each_pipeline():
    assert stages([Step(0, peers=x) for x in ([2], [3], [0, 4], [1, 5], [2], [3])]) == [
        0,
        0,
        1,
        1,
        2,
        2,
    ]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_activations_add_up_however_they_are_split(axis):
    def error(values):
        parts = [moments_of(x) for x in np.split(values, 2, axis)]
        return compare(joined(parts * 2), moments_of(ROWS)).error

    assert error(ROWS) < 1e-12
    assert error(ROWS * 1.001) == pytest.approx(1e-3, rel=0.01)


def forward(**outputs):
    modules = {k: {"name": k, "line": "", "class": "A", "settings": {}} for k in outputs}
    return Step(
        0, values={f"{k}:output": moments_of(x) for k, x in outputs.items()}, modules=modules
    )


def test_a_difference_that_its_caller_makes_up_for_is_passed_over():
    trusted = forward(**{"a.fused": ROWS, "a": ROWS, "b": ROWS})
    script = forward(**{"a.fused": ROWS - 1, "a": ROWS, "b": 1.01 * ROWS})
    assert first_module([script], trusted, [], "float32").finding.where == "b"
    assert first_module([trusted], trusted, [], "float32") is None


def test_an_error_is_traced_to_where_it_leaps():
    trusted = forward(a=ROWS, b=ROWS, c=ROWS)
    script = forward(a=ROWS, b=1.00003 * ROWS, c=1.0001 * ROWS)
    assert first_module([script], trusted, [], "float32").finding.where == "b"


def test_padding_and_order_do_not_make_another_batch():
    tokens = RANDOM.integers(5, 99, (4, 6))

    def difference(found):
        steps = (Step(0, batch={"ids": moments_of(x)}) for x in (found, tokens))
        return describe_other_batch([next(steps)], next(steps), 1e-4)

    assert not difference(tokens[::-1])
    assert not difference(np.pad(tokens, [(0, 0), (0, 2)], constant_values=3))
    assert difference(tokens + np.eye(4, 6, dtype=int)) == "the model's ids has other values"
    assert "18 elements" in difference(tokens[:3])


def collective(reduction, given, received):
    call = {"operator": "x", "key": "0", "ranks": [0, 1], "dtype": "float32", "phase": "forward"}
    call |= {"line": "", "size": 5, "reduction": reduction}
    ranks = [Step(0, collectives=[call | {"sent": [x, x], "received": received}]) for x in given]
    return [bool(x) for x in judge_collectives(ranks)]


@pytest.mark.parametrize(
    ("reduction", "right"),
    [
        ("sum", [WEIGHT[0] + WEIGHT[1]]),
        ("avg", [WEIGHT[:2].mean(0)]),
        ("max", [WEIGHT[:2].max(0)]),
        ("", list(WEIGHT[:2])),
    ],
)
def test_a_collectives_result_must_follow_from_its_inputs(reduction, right):
    assert collective(reduction, WEIGHT[:2], right) == [False, False]
    assert collective(reduction, WEIGHT[:2], [1.001 * x for x in right]) == [True, True]
