"""Rounds of optimizers, and the pieces of a large call, without a framework."""

import numpy as np
import pytest

from conformance._audit.worker.pieces import problems
from conformance._audit.worker.schedule import PATIENCE, Plan, Schedule
from conformance._core.audit import Observed


class Optimizer:
    def __init__(self):
        self.parameters = [object()]


def run(plan, rounds, count=2):
    """Each round has the numbers of the optimizers that step, each after a pass of its own."""
    optimizers = [Optimizer() for _ in range(count)]
    schedule = Schedule(plan, lambda: [x for optimizer in optimizers for x in optimizer.parameters])
    step, audited = None, []
    for number in (number for numbers in rounds for number in numbers):
        if step is None:
            if schedule.is_over:
                break
            step = schedule.done
        optimizer, is_audited = optimizers[number], schedule.is_audited(step)
        audited += [(step, number)] if is_audited else []
        if schedule.updated(optimizer, optimizer.parameters, step, is_audited, True):
            schedule.end_round()
            step = None
    return schedule, audited


def test_a_step_is_a_round():
    schedule, audited = run(Plan(every=10), [(0, 1)] * 25)
    assert (schedule.done, audited) == (25, [(s, k) for s in (0, 10, 20) for k in (0, 1)])


@pytest.mark.parametrize("period", [2, 5, 10, 50])
@pytest.mark.parametrize("every", [7, 10, 100])
def test_a_delayed_optimizer_is_audited_throughout(period, every):
    rounds = [(0, 1) if i % period == period - 1 else (0,) for i in range(1000)]
    schedule, audited = run(Plan(every=every), rounds)
    assert abs(schedule.done - 1000) <= 1
    assert sum(k for _, k in audited) >= 1000 // (every + period) - 2
    assert len({step for step, _ in audited}) <= 4 * 1000 // every + 3 * PATIENCE


def test_a_short_audit_waits_for_a_delayed_optimizer_but_not_for_ever():
    schedule, audited = run(Plan(steps=3), [(0,) * 5 + (1,)] * 9)
    assert (audited[-2][1], schedule.done <= 6) == (1, True)
    schedule, _ = run(Plan(steps=3), [(0,)] * 99)
    assert (schedule.done, len(schedule.idle())) == (PATIENCE + 1, 1)


def test_a_plan_counts_from_its_start():
    assert run(Plan(steps=2, start=5), [(0,)] * 99, count=1)[1] == [(5, 0), (6, 0)]
    assert run(Plan(every=40, start=5), [(0,)] * 99, count=1)[1] == [(5, 0), (45, 0), (85, 0)]


@pytest.mark.parametrize(("m", "k", "n"), [(2049, 8, 2051), (300, 9001, 700), (70001, 5, 7)])
@pytest.mark.parametrize("backward", [False, True])
def test_the_pieces_of_a_large_result_have_each_element_once(m, k, n, backward):
    inputs, y = [np.empty((m, k), "f4"), np.empty((k, n), "f4")], np.empty((m, n), "f4")
    call = Observed(
        operator="", inputs=inputs, names=[], dtype="", run=None, axes=["mk", "kn", "mn"]
    )
    counts = [np.zeros(x.shape, "i1") for x in (inputs if backward else [y])]
    pieces = list(problems(call, [y], range(len(counts)), backward))
    for piece in pieces:
        for target in piece.targets:
            piece.part(counts[target], target)[...] += 1
    assert len(pieces) > len(counts)
    assert all((x == 1).all() for x in counts)
