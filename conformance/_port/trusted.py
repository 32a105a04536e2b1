"""Where expectations come from: the trusted model itself, or its golden."""

from collections.abc import Sequence

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.errors import CannotJudge, Skipped
from conformance._io.goldens.divergences import Divergence
from conformance._port.client import Batches, PortClient
from conformance._port.files import tape
from conformance._port.files.drops import Drops
from conformance._port.files.golden import (
    PortGolden,
    PortGoldenHeader,
    TrustedReplay,
    TrustedTraining,
    TrustedUpdates,
    UpdatesHeader,
)
from conformance._port.measure import measure_replay, measure_training
from conformance._port.updates import measure_updates
from conformance._port.worker.groups import group
from conformance._port.worker.points import LOSS, MODEL


class LiveModel:
    def __init__(self, side: PortClient, batches: Batches, listed: Sequence[Divergence]) -> None:
        self._side, self.label = side, side.label
        try:
            self.survey = side.open("float64", batches, listed)
        except Skipped as reason:
            raise CannotJudge(f"{reason} The trusted side must run in float64.") from None
        self.divergences, self.has_optimizer = side.divergences, side.has_optimizer
        built = side.read(list(self.survey.tensors))
        self.built = {name: x.astype(np.float32) for name, x in built.items()}
        """Its weights as its factory gave them."""
        self.weights = tape.first_weights(self.built, self.survey)
        self.unsaved, self.drawn = side.unsaved(), side.drawn
        self.arrange, self.feeding = side.arrange, side.feeding
        self.drops = side.drops
        side.keep(weight=self.weights)
        self._training: TrustedTraining | None = None
        self._updates: TrustedUpdates | None = None
        self._undefined: set[str] = set()
        self.points: list[str] = []
        """At which it is cut now."""

    def replay(self, points: list[str]) -> TrustedReplay:
        return self._measure(points, tape.jittered(self._tap(points)), False)

    def training(self, paired: set[str], outputs: list[str] | None) -> TrustedTraining:
        own = self._side, self.survey, paired, outputs
        self._training = self._training or measure_training(*own)
        return self._training

    def updates(self, paired: set[str]) -> TrustedUpdates:
        self._updates = self._updates or measure_updates(self._side, self.survey, paired)
        return self._updates

    def golden(
        self,
        points: list[str],
        paired: set[str],
        outputs: list[str] | None,
        names: dict[str, str],
        batches: list[Arrays],
        digest: str,
        drops: Drops | None,
    ) -> PortGolden:
        """`batches` are the user's own, if any."""
        levels, training = tape.quantiles(self._tap(points)), self.training(paired, outputs)
        replay = self._measure(points, tape.drawn(levels, self.survey.points), True)
        own = self.updates(paired) if self.has_optimizer else None
        header = PortGoldenHeader(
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
            batches=list(map(list, batches)),
            updates=UpdatesHeader(own.settings, own.leaders, own.step) if own else None,
            drops=drops.header if drops else None,
        )
        arrays = self.weights, levels, replay, training, self.unsaved
        return PortGolden(header, *arrays, batches, own, drops)

    def _measure(
        self, points: list[str], given: dict[str, Array], condensed: bool
    ) -> TrustedReplay:
        graph, self.points = graph_name(points), list(group(given, "value"))
        return measure_replay(self._side, self.survey, graph, given, condensed, self._undefined)

    def _tap(self, points: list[str]) -> dict[str, Array]:
        """A port that holds NaN has nothing to compare with, and is left uncut."""
        found = self._side.tap({name: self.survey.points[name] for name in points})
        values = group(found, "value")
        ends = [x for name, x in values.items() if name.startswith((MODEL, LOSS))]
        if not all(np.isfinite(x).all() for x in ends):
            raise CannotJudge(f"the trusted {self._side.factory} returns NaN or infinity. Mend it.")
        self._undefined |= {name for name, x in values.items() if np.isnan(x).any()}
        return {key: x for key, x in found.items() if key.partition(":")[2] not in self._undefined}


class StoredModel:
    def __init__(self, golden: PortGolden) -> None:
        self._golden, self.weights, self.unsaved = golden, golden.weights, golden.unsaved
        self.survey, self.divergences = golden.header.survey, golden.header.divergences
        self.label = f"the golden of {golden.header.trusted}"
        self.has_optimizer, self.drops = golden.updates is not None, golden.drops

    def replay(self, points: list[str]) -> TrustedReplay:
        for name in (x for x in self._golden.replay.points if x not in points):
            raise CannotJudge(
                f"the golden holds the tensors around the trusted {name.rsplit('/', 3)[0]}, but no "
                "layer of yours now has that place and those shapes. Pair one with --map, or "
                "judge it live, with --against and --against-model."
            )
        return self._golden.replay

    def updates(self, paired: set[str]) -> TrustedUpdates:
        assert self._golden.updates is not None
        return self._golden.updates

    def training(self, paired: set[str], outputs: list[str] | None) -> TrustedTraining:
        training = self._golden.training
        tensors = (*training.names["gradients"], *training.names["buffers"])
        for name in (x for x in tensors if x not in paired):
            raise CannotJudge(f"the golden holds {name}, which now has no pair. Use --map.")
        return training


def graph_name(points: Sequence[str]) -> str:
    """Within one check, a second set of ports is always a smaller one."""
    return f"cut-at-{len(points)}"
