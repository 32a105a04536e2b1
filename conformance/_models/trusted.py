"""Where expectations come from: the trusted model itself, or its golden."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from conformance._contract import Batch
from conformance._errors import CannotJudge, Skipped
from conformance._goldens.divergences import Divergence
from conformance._models import tape
from conformance._models.golden import Golden, Header
from conformance._models.measure import Replay, Training, measure_replay, measure_training
from conformance._models.side import Side
from conformance._models.worker.groups import group
from conformance._models.worker.ports import MODEL

if TYPE_CHECKING:
    from conformance._contract import Array


class Live:
    def __init__(self, side: Side, batches: Sequence[Batch], listed: Sequence[Divergence]) -> None:
        self._side, self.label = side, side.label
        try:
            self.survey = side.open("float64", batches, listed)
        except Skipped as reason:
            raise CannotJudge(f"{reason} The trusted side must run in float64.") from None
        self.divergences = side.divergences
        self.weights = tape.first_weights(side.read(), self.survey)
        side.keep(weight=self.weights)
        self._training: Training | None = None
        self._undefined: set[str] = set()

    def replay(self, ports: list[str]) -> Replay:
        return self._measure(ports, tape.jittered(self._tap(ports)), False)

    def training(self, paired: set[str]) -> Training:
        self._training = self._training or measure_training(self._side, self.survey, paired)
        return self._training

    def golden(
        self, ports: list[str], paired: set[str], names: dict[str, str], digest: str
    ) -> Golden:
        levels, training = tape.quantiles(self._tap(ports)), self.training(paired)
        replay = self._measure(ports, tape.drawn(levels, self.survey.ports), True)
        header = Header(
            trusted=self.label,
            made_on=self._side.environment["versions"],
            inputs_digest=digest,
            losses=training.trajectory["loss"].ravel().tolist(),
            bounds=training.bounds,
            map=names,
            divergences=self.divergences,
            names=training.names,
            survey=self.survey,
            cutoffs=replay.cutoffs,
            undefined=replay.undefined,
        )
        return Golden(header, self.weights, levels, replay, training)

    def _measure(self, ports: list[str], given: dict[str, Array], condensed: bool) -> Replay:
        graph = graph_name(ports)
        return measure_replay(self._side, self.survey, graph, given, condensed, self._undefined)

    def _tap(self, ports: list[str]) -> dict[str, Array]:
        """A port that holds NaN has nothing to compare with, and is left uncut."""
        found = self._side.tap({name: self.survey.ports[name] for name in ports})
        values = group(found, "value")
        if not all(np.isfinite(x).all() for name, x in values.items() if name.startswith(MODEL)):
            raise CannotJudge(f"the trusted {self._side.factory} returns NaN or infinity. Mend it.")
        self._undefined |= {name for name, x in values.items() if np.isnan(x).any()}
        return {key: x for key, x in found.items() if key.partition(":")[2] not in self._undefined}


class Stored:
    def __init__(self, golden: Golden) -> None:
        self._golden, self.weights = golden, golden.weights
        self.survey, self.divergences = golden.header.survey, golden.header.divergences
        self.label = f"the golden of {golden.header.trusted}"

    def replay(self, ports: list[str]) -> Replay:
        for name in (x for x in self._golden.replay.ports if x not in ports):
            raise CannotJudge(
                f"the golden holds the tensors around the trusted {name.rsplit('/', 3)[0]}, but no "
                "layer of yours now has that place and those shapes. Pair one with --map, or "
                "judge it live, with --against and --against-model."
            )
        return self._golden.replay

    def training(self, paired: set[str]) -> Training:
        training = self._golden.training
        for name in (x for own in training.names.values() for x in own if x not in paired):
            raise CannotJudge(f"the golden holds {name}, which now has no pair. Use --map.")
        return training


def graph_name(ports: Sequence[str]) -> str:
    """Within one check, a second set of ports is always a smaller one."""
    return f"cut-at-{len(ports)}"
