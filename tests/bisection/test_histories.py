"""The search alone, on histories whose answer is known."""

import random

import pytest

from conformance._bisect.search import Change, Trial, chain, find_change
from conformance._core.errors import CannotJudge

WORDS = {"c": "conforms", "m": "moved", "d": "differs", "?": "skipped"}


def searched(letters):
    names, tried = list(map(str, range(len(letters)))), []

    def judge(name, left):
        tried.append(name)
        return Trial(WORDS[letters[int(name)]], "why")

    change = find_change(names[0], chain(names), judge)
    assert len(set(tried)) == len(tried)
    return change, len(tried)


@pytest.mark.parametrize(
    ("letters", "first", "skipped"),
    [
        ("cd", "1", []),
        ("cccdd", "3", []),
        ("dddcc", "3", []),
        ("ccmmm", "2", []),
        ("ccmmd", "4", []),
        ("mccmdd", "4", []),
        ("cm?d", "3", ["2"]),
        ("ddmcc", "2", []),
        ("cc?cd?d", "4", []),
        ("cc??dd", "4", ["2", "3"]),
        ("ccdd??", "2", []),
        ("ccc??", None, ["3", "4"]),
        ("cccc", None, []),
    ],
)
def test_the_first_change_is_found_or_bracketed(letters, first, skipped):
    assert searched(letters)[0] == Change(first, skipped)


def test_a_start_that_cannot_be_judged_is_an_error():
    with pytest.raises(CannotJudge, match=r"0 cannot be judged.*why"):
        searched("?cd")


def test_a_long_broken_stretch_is_not_walked_through():
    assert searched("c" * 700 + "d" * 325)[1] <= 12
    change, trials = searched("c" * 300 + "?" * 400 + "c" * 100 + "d" * 200)
    assert (change, trials < 20) == (Change("800", []), True)


@pytest.mark.parametrize("seed", range(30))
def test_the_culprit_is_found_among_branches(seed):
    draw, parents = random.Random(seed), {}
    for index in range(1, 40):
        parents[str(index)] = [str(draw.randrange(index)) for _ in range(draw.randint(1, 2))]
    parents["merge"] = list(parents)
    culprit, wrong = draw.choice(list(parents)), set()
    for name, own in parents.items():
        wrong |= {name} if name == culprit or wrong & set(own) else set()
    change = find_change("0", parents, lambda x, _: Trial("differs" if x in wrong else "conforms"))
    assert change == Change(culprit, [])
