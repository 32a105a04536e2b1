"""Measuring the dropout of a port and of its trusted side, and comparing the two."""

import zlib

import numpy as np

from conformance._core.contract import Arrays
from conformance._core.errors import CannotJudge
from conformance._port.checks.cuts import Cut
from conformance._port.checks.declared_drops import judge_declared_drops
from conformance._port.checks.drops import DropComparison, DropJudgement
from conformance._port.checks.pairing import Pairing
from conformance._port.client import PortClient
from conformance._port.files.drops import Drops
from conformance._port.trusted import LiveModel, StoredModel
from conformance._port.worker.effects import WatchedPoint
from conformance._port.worker.points import LOSS, MODEL

_OLD_GOLDEN = "this golden did not measure it; write it again with --update-golden"
_NOT_STEERED = "an adapter's models have no `steered`"
_GIVEN = 0.25, 1.0
"""The range of the layers' outputs. A ReLU lets them through, and they may be probabilities."""


class DropCheck:
    """Both sides must hold the trusted weights. `cuts` are those of the replay."""

    def __init__(
        self, mine: PortClient, trusted: LiveModel | StoredModel, pairing: Pairing, cuts: list[Cut]
    ) -> None:
        self._mine, self._trusted, self._pairing, self._cuts = mine, trusted, pairing, cuts
        self.measured: Drops | None = None
        """The trusted side's, for its golden."""
        self.notices: list[str] = []

    def run(self) -> DropJudgement:
        try:
            if isinstance(self._trusted, StoredModel):
                return self._against_golden(self._trusted.drops)
            return self._against_live(self._trusted)
        except CannotJudge as reason:
            return DropJudgement(doubts=[str(reason)])

    def _against_live(self, trusted: LiveModel) -> DropJudgement:
        """A mask may commute with a layer, as with a layer scale. So that is tried uncut too."""
        facing = {x.theirs: x for x in self._cuts if self._is_anchor(x)}
        cuts = [facing[name] for name in self._pairing.theirs.points if name in facing]
        self.measured = _measure_trusted(trusted, cuts)
        first = self._compare(self.measured, cuts, _NOT_STEERED)
        crossed = {x.pair.mine.layer for x in cuts if x.theirs in first.crossed} - {MODEL, LOSS}
        if not crossed:
            return first
        cuts = [x for x in cuts if x.pair.mine.layer not in crossed]
        coarser = _measure_trusted(trusted, cuts)
        again = self._compare(coarser, cuts, _NOT_STEERED)
        if again.doubts or len(again.findings) >= len(first.findings):
            return first
        self.measured = coarser
        return again

    def _against_golden(self, stored: Drops | None) -> DropJudgement:
        by_name = {x.theirs: x for x in self._cuts}
        cuts = [by_name[name] for name in stored.points] if stored else []
        result = self._compare(stored, cuts, _OLD_GOLDEN)
        inside = {x.pair.mine.layer for x in cuts if self._pairing.is_random(x.pair)}
        if unsure := [x for x in result.findings if x.where in inside and result.crossed]:
            result.findings = [x for x in result.findings if x not in unsure]
            result.doubts.append(
                f"your {unsure[0].where} drops inside a layer at which the golden was cut; write "
                "it again with --update-golden"
            )
        return result

    def _compare(self, theirs: Drops | None, cuts: list[Cut], why_unmeasured: str) -> DropJudgement:
        mine = None
        if theirs:
            points = [
                WatchedPoint(x.mine, x.shapes[0], np.argsort(x.axes).tolist(), x.shapes[1])
                for x in cuts
            ]
            given = _given(cuts)
            values = {x.mine: x.to_mine(given[x.theirs]) for x in cuts if x.theirs in given}
            mine = self._mine.drops(points, values)
        if theirs and mine:
            count = len(theirs.drops)
            self.notices = [f"random draws compared in training, with chosen numbers: {count}"]
            return DropComparison(mine, theirs, mine.points, self._mine.follow_probe).judge()
        why = _NOT_STEERED if theirs else why_unmeasured
        cut = [x.theirs for x in self._cuts]
        return judge_declared_drops(self._pairing, self._measure_alone(), cut, why)

    def _measure_alone(self) -> Drops | None:
        """The whole port, watched around the layers that stand for the trusted random ones."""
        pairing = self._pairing
        calls = [x.mine for x in pairing.calls if x.theirs.layer in pairing.theirs.random]
        calls += [pairing.mine.whole, pairing.mine.of_loss]
        shapes = {name: shape for call in calls for name, shape in call.points.items()}
        return self._mine.drops([WatchedPoint(k, x, [], x) for k, x in shapes.items()], {})

    def _is_anchor(self, cut: Cut) -> bool:
        """Masks are placed by the layers with weights, since one may be on either side of a ReLU.

        A layer that draws is none: the other model may drop just outside it.
        """
        pairing, layer = self._pairing, cut.pair.theirs.layer
        if layer in (MODEL, LOSS):
            return True
        return bool(pairing.theirs.layers[layer]) and not pairing.is_random(cut.pair)


def _measure_trusted(trusted: LiveModel, cuts: list[Cut]) -> Drops | None:
    points = [WatchedPoint(x.theirs, x.shapes[1], [], x.shapes[1]) for x in cuts]
    return trusted.drops(points, _given(cuts), probed=True)


def _given(cuts: list[Cut]) -> Arrays:
    """By trusted point, the outputs of layers. Stored goldens rest on each bit of them."""
    found = {}
    for cut in (x for x in cuts if x.side == "output" and x.pair.mine.layer not in (MODEL, LOSS)):
        random = np.random.RandomState(zlib.crc32(cut.theirs.encode()))
        found[cut.theirs] = random.uniform(*_GIVEN, cut.shapes[1]).astype(np.float32)
    return found
