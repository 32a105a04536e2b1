"""Ways to get ranks, accumulation and loss scaling wrong."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.arrays import best_factor
from conformance._core.contract import Setup, owner
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.causes.fit import Cause, Factor, Guess, Hypothesis, number
from conformance._spec.models import model_of

_BY_SAMPLE = ("output", "input gradient")


def explain_on_axes(
    setup: Setup, loss_scale: float, rivals: list[TensorCheck]
) -> tuple[TensorCheck, Cause]:
    """If none of these fits, the usual hypotheses are tried on the first wrong shard."""
    first, shards = rivals[0], setup.ranks * setup.accumulation
    if first.found.shape != first.expected.shape or not np.isfinite(first.found).all():
        return find_cause(rivals)
    for hypothesis in _hypotheses(first, setup, loss_scale):
        if text := hypothesis.confirm(first):
            return first, Cause(hypothesis.kind, text)
    if shards == 1 or first.what not in _BY_SAMPLE:
        return find_cause(rivals)
    wrong = [x for x in range(shards) if _shard(first, x, shards).excess() > 1] or [0]
    check, cause = find_cause([_shard(rival, wrong[0], shards) for rival in rivals])
    if len(wrong) < shards:
        which = f"{len(wrong)} of {shards} shards are wrong, first {_name(wrong[0], setup)}"
        cause = Cause(cause.kind, f"{cause.text}; {which}")
    return check, cause


def _hypotheses(check: TensorCheck, setup: Setup, scale: float) -> Iterator[Hypothesis]:
    call, shards = check.call, setup.ranks * setup.accumulation
    if call is None:
        return
    inputs = set(model_of(setup).batch._fields)
    if check.phase != "update" and (whole := call.operator.unsharded()) != call.operator:
        text = "batch norm takes its statistics over the whole batch, not over each shard"
        yield Guess(text, replace(call, operator=whole))
    by_sample = call.method == "forward" and check.expected.ndim
    if by_sample and setup.ranks > 1 and inputs & set(call.arguments):
        for rank, own in enumerate(np.split(check.expected, setup.ranks)):
            text = f"every rank is given the same shard, rank {rank}'s"
            yield Guess(text, partial(np.concatenate, [own] * setup.ranks))
    if call.method != "backward":
        return
    of_loss, of_parameter = check.where == "loss", check.what == "gradient"
    if scale > 1 and of_parameter:
        yield Factor(f"the gradient is not unscaled: it holds the loss scale, {scale:g}", scale)
        yield Factor(f"the gradient is divided twice by the loss scale, {scale:g}", 1 / scale)
    if scale > 1 and of_loss:
        yield Factor(f"the loss is not multiplied by the loss scale, {scale:g}", 1 / scale)
    if setup.accumulation > 1 and (of_loss or (of_parameter and setup.ranks != setup.accumulation)):
        yield Factor("the micro-batches are summed, not averaged", setup.accumulation)
    if setup.ranks > 1 and of_parameter:
        yield Factor(f"it is summed over the {setup.ranks} ranks, not averaged", setup.ranks)
        own = _from_shards(call, range(setup.accumulation), shards)
        for factor in (setup.ranks, 1):
            text = "it is rank 0's own gradient: it was left out of the all-reduce"
            yield Guess(text, partial(np.multiply, factor, own))
    if setup.accumulation > 1 and of_parameter:
        last = range(setup.accumulation - 1, shards, setup.accumulation)
        text = "it is the last micro-batch's alone: gradients are cleared between them"
        yield Guess(text, partial(_from_shards, call, last, shards))
    if setup.precision and (best := _best_factor(check)):
        yield Factor(f"{check.what} scaled by {number(best)}", best)


def _best_factor(check: TensorCheck) -> float:
    """A short format's rounding grows with the result, so the usual fit misses a large factor."""
    factor = best_factor(check.found, check.expected)
    return float(f"{factor:.3g}") if np.isfinite(factor) else 0.0


def _from_shards(call: Call, kept: range, shards: int) -> Any:
    dy = call.arguments["gradient"].copy()
    for index, part in enumerate(np.split(dy, shards)):
        part *= index in kept
    return call.given({"gradient": dy})()


def _shard(check: TensorCheck, index: int, shards: int) -> TensorCheck:
    """The check about one shard's images. The loss's gradient cannot be cut like that."""

    def cut(x: Any) -> Any:
        return np.split(x, shards)[index]

    def cut_activations(arrays: Any, parameters: set[str]) -> dict[str, Any]:
        return {name: x if name in parameters else cut(x) for name, x in arrays.items()}

    call = check.call
    assert call is not None
    if check.where == "loss":
        return check
    names = [*call.arguments, *check.neighbours]
    owned = {x for x in names if owner(x) != x}
    operator = call.operator.unsharded()
    return replace(
        check,
        found=cut(check.found),
        expected=cut(check.expected),
        allowed=cut(np.broadcast_to(check.allowed, check.expected.shape)),
        call=replace(call, operator=operator, arguments=cut_activations(call.arguments, owned)),
        neighbours=cut_activations(check.neighbours, owned),
    )


def _name(shard: int, setup: Setup) -> str:
    rank, micro = divmod(shard, setup.accumulation)
    words = [f"rank {rank}"] * (setup.ranks > 1)
    return ", ".join(words + [f"micro-batch {micro}"] * (setup.accumulation > 1))
