"""Which cases a search tries, and how it makes a failing one small."""

from itertools import combinations
from random import Random

import pytest

from conformance._core.errors import CannotJudge
from conformance._search.pairs import Pairs, singles
from conformance._search.profiles import make_profile
from conformance._search.shrink import shrink
from conformance._search.trial import TrialOutcome
from conformance._spec.operators import all_operators

OPERATORS = all_operators()


def planned(operator, allowed=lambda case: True):
    pairs, cases = Pairs(operator, Random(0)), []
    for case in pairs.cases(allowed):
        pairs.cover(case)
        cases.append(case)
    return pairs, cases


def pairs_in(operator, cases):
    return {x for case in cases for x in combinations([(k, case[k]) for k in operator.options], 2)}


@pytest.mark.parametrize("name", ["conv2d", "max_pool", "cross_entropy", "sgd"])
def test_few_cases_hold_every_valid_pair(name):
    operator, random = OPERATORS[name], Random(1)
    pairs, cases = planned(operator)
    draws = ({k: random.choice(x) for k, x in operator.choices.items()} for _ in range(3000))
    valid = filter(operator.allows, (operator.simplest.but(**x) for x in draws))
    assert pairs_in(operator, valid) <= pairs_in(operator, cases)
    assert (pairs.covered, pairs.unreachable) == (len(pairs_in(operator, cases)), 0)
    assert len(cases) < 90
    assert all(map(operator.allows, cases))


def test_each_option_value_is_tried_alone():
    relu = OPERATORS["relu"]
    each = list(singles(relu, Random(0)))
    cases, lone = ([x for x in each if (x.batch == 1) == own] for own in (False, True))
    departures = [[(k, x[k]) for k in relu.options if x[k] != relu.simplest[k]] for x in cases]
    alone = {k: values[1:] for k, values in relu.options.items() if k != "strided"}
    assert departures == [[(k, x)] for k, values in alone.items() for x in values]
    assert len({(x.strides, x.strided) for x in lone}) == 3 * len(alone["strides"])
    assert min(min(case.image) for case in cases) > 1


def test_pairs_that_cannot_run_are_counted_apart():
    pairs, cases = planned(OPERATORS["relu"], lambda case: case.dtype != "float16")
    assert (pairs.covered, pairs.unreachable) == (159, 19)
    assert {case.dtype for case in cases} == {"float32", "float64", "bfloat16"}


def test_a_case_that_was_not_judged_covers_nothing():
    pairs = Pairs(OPERATORS["accuracy"], Random(0))
    assert list(pairs.cases(lambda case: True))
    assert (pairs.covered, pairs.unreachable) == (0, 12)


@pytest.mark.parametrize(
    ("fails", "minimal"),
    [
        (lambda x: x.bias and x.inputs >= 5, {"bias": True, "inputs": 8}),
        (lambda x: x.inputs == x.outputs > 1, {"inputs": 2, "outputs": 2}),
        (lambda x: True, {}),
    ],
)
def test_shrinking_keeps_only_what_the_failure_needs(fails, minimal):
    linear = OPERATORS["linear"]
    case = linear.simplest.but(rank=3, bias=True, batch=5, inputs=35, outputs=35, seed=77)
    assert linear.essentials(shrink(linear, case, fails, 60)) == minimal
    assert shrink(linear, case, fails, -1) == case


def test_errors_that_differ_only_in_numbers_and_paths_are_alike():
    def marks(text):
        return TrialOutcome({"error": f"RuntimeError: kernel, {text}"}).marks

    assert marks("/a/b.cpp:7, index 3 too large") == marks("/c/d.cpp:70, index 25 too large")
    assert marks("/a/b.cpp:7, index 3 too large") != marks("/a/b.cpp:7, index 3 too small")


def test_quick_is_seeded_and_deep_is_not():
    assert make_profile("quick", None, None).seed == 0
    assert len({make_profile("deep", None, None).seed for _ in range(5)}) > 1
    assert make_profile("deep", 7, 1.0).seed == 7


@pytest.mark.parametrize("seconds", [-1.0, float("nan"), float("inf")])
def test_a_search_must_end(seconds):
    with pytest.raises(CannotJudge, match="--ops-seconds"):
        make_profile("deep", None, seconds)
