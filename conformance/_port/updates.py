"""Running both sides' own optimizers and schedules, apart from their models."""

from collections.abc import Mapping

import numpy as np

from conformance._core.contract import Array
from conformance._judge.noise import METHODS
from conformance._port.checks.updates import horizon
from conformance._port.client import PortClient
from conformance._port.files.golden import TrustedUpdates, Updates
from conformance._port.files.survey import Survey
from conformance._port.worker.optimizer import KINDS

MOST_STEPS = 5000
_MOST_GROUPS = 8
_METHOD = METHODS["float32"]


def measure_updates(side: PortClient, survey: Survey, paired: set[str]) -> TrustedUpdates:
    """The probe holds the schedule at its first peak, where an update is largest."""
    own = {k: x.shape for k, x in survey.tensors.items() if k in paired and x.used and all(x.shape)}
    names = list(own)
    first = side.rates(names, 1)[0] if own else []
    of_each_rate = (names[i] for i in np.unique(first, return_index=True)[1])
    leaders = list(dict.fromkeys([*names[:1], *names[-1:], *of_each_rate]))[:_MOST_GROUPS]
    rates = side.rates(leaders, MOST_STEPS) if own else np.zeros((1, 0))
    step = int(np.argmax(np.nan_to_num(rates[: horizon(rates)]).sum(axis=1)))
    plain, moved = side.probe(own, step), side.probe(own, step, _METHOD.noise)["moves"]
    noise = {name: _by_kind(np.abs(moved[name] - x)) for name, x in plain["moves"].items()}
    same = {name: name for name in names}
    return TrustedUpdates(same, rates, plain["settings"], plain["moves"], leaders, step, noise)


def _by_kind(moves: Array) -> Array:
    each = [moves[:, kind :: len(KINDS)].max(axis=1, initial=0) for kind in KINDS]
    return np.stack([_METHOD.margin * x for x in each], axis=1)


def run_updates(
    side: PortClient, survey: Survey, trusted: TrustedUpdates, mine: Mapping[str, str]
) -> Updates:
    """`mine` has the port's name by the trusted one. A frozen weight is left out."""
    names = {k: mine[k] for k in trusted.names if k in mine}
    names = {k: x for k, x in names.items() if "frozen" not in survey.tensors[x].treatment}
    names = {k: x for k, x in names.items() if survey.tensors[x].treatment != "buffer"}
    leaders = [names.get(name) for name in trusted.leaders]
    known = side.rates(list(filter(None, leaders)), len(trusted.rates)) if any(leaders) else None
    rates = np.full((len(trusted.rates if known is None else known), len(leaders)), np.nan)
    if known is not None:
        rates[:, [x is not None for x in leaders]] = known
    step = min(trusted.step, len(rates) - 1)
    found = side.probe({name: survey.tensors[name].shape for name in names.values()}, step)
    settings, moves = (
        {k: found[x][own] for k, own in names.items()} for x in ("settings", "moves")
    )
    return Updates(names, rates, settings, moves)
