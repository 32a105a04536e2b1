"""`conformance run` under a framework's launcher: rank 0 is the run, and the others follow it."""

import dataclasses
from collections.abc import Mapping
from contextlib import closing

import msgspec

from conformance._core.errors import CannotJudge
from conformance._io.recipes import Recipe
from conformance._io.recipes.schema import ScheduleTable
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._runtime.launcher import device_of, launched, read_launch
from conformance._runtime.worker.replica import ReplicaService
from conformance._training.clients import TargetClient
from conformance._training.pool import Pool


def take_launched_rank(pool: Pool, recipe: Recipe, dtypes: Mapping[KnownTarget, str]) -> int:
    """Return this command's rank. Any but 0 has then done its part: it needs no data or folder."""
    if recipe.parallel.ranks == 1 or not launched():
        return 0
    launch = read_launch()
    if launch.ranks != recipe.parallel.ranks:
        raise CannotJudge(
            f"the launcher started {launch.ranks} ranks, but the recipe has "
            f"{recipe.parallel.ranks}. Pass --ranks {launch.ranks}."
        )
    own = [(target, dtype) for target, dtype in dtypes.items() if target is not REFERENCE]
    if len(own) != 1:
        raise CannotJudge("a launcher starts one group of ranks. Name one framework's --target.")
    device = device_of(pool.settings.device, launch.local_rank)
    pool.settings = dataclasses.replace(pool.settings, launch=launch, device=device)
    if launch.rank:
        [(target, dtype)] = own
        # The schedule depends on the data, and comes from rank 0 with the other settings.
        unscheduled = msgspec.structs.replace(recipe, schedule=ScheduleTable())
        given = target, unscheduled, dtype, pool.settings, pool.scratch
        with closing(TargetClient(ReplicaService, *given)) as client:
            client.wait()
    return launch.rank
