"""Comparing whole steps, counting their tensors, and pairing two models."""

import math

import numpy as np
import pytest

from conformance._judge.pairing import pair_forms, shifted_parents
from conformance._judge.steps import NOT_FINITE, Gap, count, distances, first_wrong
from conformance._judge.tally import Tally


@pytest.mark.parametrize("error", [2.0, math.inf, math.nan])
def test_the_first_wrong_tensor_is_named(error):
    gaps = {"a": Gap(0.5, 1, 10), "b": Gap(error, 1, 10), "c": Gap(3, 1, 10)}
    found = first_wrong(4, "backward", gaps, "gradients")
    assert (found.step, found.where, found.allowed) == (4, "b", 0.1)
    assert found.context == "2 of 3 gradients differ, up to c; 1 before it agree"
    assert found.cause == ("" if error == 2 else NOT_FINITE)


def test_no_tolerance_admits_nan():
    assert Gap(math.inf, math.inf).is_wrong
    assert list(distances(np.array([[np.nan], [0], [1]]), np.zeros((3, 1))) > 1) == [1, 0, 1]


@pytest.mark.parametrize(
    ("gap", "is_sharp"),
    [
        (Gap(0, 4e-4), True),
        (Gap(0, 6e-4), False),
        (Gap(1e-5, 0.5, agreement=1e-5), True),
        (Gap(6e-4, 0.5, agreement=6e-4), False),
        (Gap(0, 1e-6, agreement=0.3), False),
    ],
)
def test_a_tensor_is_sharp_by_its_tolerance_or_by_measured_agreement(gap, is_sharp):
    tally = Tally()
    assert count(tally, "backward", {"w": gap}, "noise") == is_sharp
    assert tally.coverage("")["backward"].why == ("" if is_sharp else "noise (w)")


def test_a_tally_counts_what_was_never_entered_as_missed():
    tally = Tally("bfloat16")
    tally.judged("forward", 0.05, name="a")
    tally.complete("forward", ["a", "b"], "no tap")
    found = tally.coverage("replay", ["buffers"])
    assert (found["forward"].sharp, found["forward"].unjudged) == (1, 1)
    assert [x.why for x in found.values()] == ["no tap (b)", "the model has none"]


def test_names_pair_first_and_a_shifted_position_is_no_name():
    mine = {"head": 1, "net.0": 4, "net.1": 4, "net.2": 4, "norm": 2}
    theirs = {"net.0": 4, "net.2": 4, "net.4": 4, "head": 1, "norm": 3}
    pairs = pair_forms(mine, theirs, shifted_parents(mine, theirs))
    assert (pairs.by_name, pairs.clashes) == ({"head": "head"}, {"norm": "norm"})
    assert pairs.by_order == {"net.0": "net.0", "net.1": "net.2", "net.2": "net.4"}
