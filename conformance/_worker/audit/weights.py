"""Handing the trusted command's weights to another run, at the start of each audited step."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.errors import CannotJudge
from conformance._core.text import some
from conformance._worker.audit.auditor import Audit
from conformance._worker.audit.peers import Peers
from conformance._worker.channel import load_message, save_message

Shapes = Mapping[str, tuple[tuple[int, ...], bool]]
"""Each tensor's shape, and whether it is trained."""


def match(mine: Shapes, theirs: Shapes) -> dict[str, str]:
    """By name, else by order and shape. Every trained tensor of either side must have a partner."""
    named = {k: k for k in mine if k in theirs and mine[k][0] == theirs[k][0]}
    trained, trusted = ([k for k, x in side.items() if x[1]] for side in (mine, theirs))
    if {*trained, *trusted} <= named.keys():
        return named
    for left, right in (list(mine), list(theirs)), (trained, trusted):
        if [mine[k][0] for k in left] == [theirs[k][0] for k in right]:
            return dict(zip(left, right, strict=True))
    lone = (
        some((f"{k} {list(side[k][0])}" for k in names if k not in named), 3) or "nothing"
        for side, names in ((mine, trained), (theirs, trusted))
    )
    raise CannotJudge(
        "the two models' parameters match neither by name nor by order and shape. "
        "Only the script has {}; only the trusted command has {}.".format(*lone)
    )


class Handover:
    """Without a `source` it saves the weights. With `noise`, it moves them by up to that share."""

    def __init__(
        self, audit: Audit, peers: Peers, folder: Path, source: str, noise: float, seed: int
    ) -> None:
        self._audit, self._peers, self._folder, self._source = audit, peers, folder, source
        self._noise, self._random = noise, np.random.default_rng(seed)

    def __call__(self, tensors: Mapping[str, Any], controls: Any) -> dict[str, str]:
        """Returns the trusted command's name for each tensor."""
        watcher, step = self._audit.watchers[-1], self._audit.ledger.step
        if not self._source:
            own = {k: [watcher.read(x), watcher.is_trained(x)] for k, x in tensors.items()}
            save_message(self._folder / f"weights-{step}", own)
            return {}
        path = Path(self._source) / f"weights-{step}"
        given = load_message(path) if path.exists() else {}
        given = (self._peers.gather(f"the start of step {step}", given) or [given])[0]
        if not given:
            return {}
        shapes = {}
        for name, x in tensors.items():
            shard = self._peers.controls and self._peers.controls.shard(x)
            shapes[name] = shard[0] if shard else watcher.read(x).shape, watcher.is_trained(x)
        aliases = match(shapes, {k: (x.shape, trained) for k, (x, trained) in given.items()})
        changed = []
        for name, alias in aliases.items():
            values, trained = given[alias]
            if trained and self._noise:
                values = values * (1 + self._noise * self._random.uniform(-1, 1, values.shape))
            if not trained and not np.array_equal(watcher.read(tensors[name]), values, True):
                changed.append(name)
            controls.write(tensors[name], np.asarray(values))
        if changed and not step:
            self._audit.note(f"not trained, yet taken from the trusted command: {some(changed)}")
        return aliases
