"""The resume check: a target goes on from a checkpoint that another target wrote."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from conformance._core.arrays import relative_gap
from conformance._core.verdict import Finding, Verdict
from conformance._io.files import locked
from conformance._io.inputs import make_weights, open_feed, scheduled_rates
from conformance._io.recipes import Recipe
from conformance._io.runs import checkpoint
from conformance._io.runs.run import ReplayReport
from conformance._io.runs.state import RunState
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._training.checker import Checker
from conformance._training.checks.replay import check_replay
from conformance._training.pool import Pool, RunRequest


class _Resumed(NamedTuple):
    step: int
    altered: Finding | None
    replay: ReplayReport
    breaches: list[Finding]


def start_resume(pool: Pool, request: RunRequest) -> Future[_Resumed]:
    return pool.begin(("resume", request), partial(_resume, pool, request))


def check_resume(
    checker: Checker, target: KnownTarget, recipe: Recipe, dtype: str = "float32"
) -> Verdict:
    """It must then hold exactly that state, and make the update that follows from it."""
    pool, info = checker.pool, checker.run(target, recipe, dtype).info
    found = pool.result(start_resume(pool, RunRequest(target, recipe, dtype)))
    replayed = msgspec.structs.replace(info, replay=found.replay, breaches=found.breaches)
    verdict = check_replay(replayed, None, checker.store.divergences)
    verdict.check, verdict.against = "resume", "the reference's checkpoint"
    verdict.findings = [found.altered] if found.altered else verdict.findings
    verdict.summary = f"goes on from the reference's checkpoint at step {found.step}"
    return verdict


def _resume(pool: Pool, request: RunRequest) -> _Resumed:
    # A missing framework needs no checkpoint.
    pool.settings.interpreter(request.target.adapter)
    rates = scheduled_rates(request.recipe)
    # Where the rate has changed, so that a schedule which starts over shows.
    step = next((x for x, rate in enumerate(rates) if rate != rates[0]), 1)
    path = _reference_checkpoint(pool, request.recipe, step)
    with pool.client(request, f"{request} / resume") as client, open_feed(request.recipe) as feed:
        client.introduce()
        state = checkpoint.load_tensors(path, checkpoint.load_header(path))[0]
        client.load(step, state)
        altered = next(_alterations(state, client.read_state(), step), None)
        [batch] = feed.training(step, step + 1)
        breaches = client.train(batch, "update")["breaches"]
        return _Resumed(step, altered, client.take_replay(), breaches)


def _alterations(given: checkpoint.State, kept: checkpoint.State, step: int) -> Iterator[Finding]:
    for part, arrays in given.items():
        for name, array in arrays.items():
            found = kept[part][name]
            if not np.array_equal(found, array):
                yield Finding(
                    step=step,
                    phase="update",
                    where=name,
                    error=relative_gap(found, array),
                    allowed=0.0,
                    cause=f"its {part} is not the one that it was given",
                )


def _reference_checkpoint(pool: Pool, recipe: Recipe, step: int) -> Path:
    folder = pool.scratch / f"checkpoint-{recipe.name}-{recipe.digest}"
    with locked(folder):
        if not (folder / checkpoint.FILE_NAME).exists():
            request = RunRequest(REFERENCE, recipe, "float32")
            with pool.client(request, f"{request} / resume") as client, open_feed(recipe) as feed:
                client.introduce()
                client.load(0, {"value": make_weights(recipe)})
                for batch in feed.training(0, step):
                    client.train(batch)
                header = checkpoint.CheckpointHeader(
                    target=REFERENCE.name,
                    dtype="float32",
                    settings=checkpoint.binding_settings(recipe),
                    data=feed.fingerprint,
                    weights="",
                    state=RunState(step=step),
                )
                checkpoint.stage(folder, header, client.read_state(), {})
                checkpoint.commit(folder)
    return folder / checkpoint.FILE_NAME
