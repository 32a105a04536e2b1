"""Which ranks hold copies of one tensor, where they split the model among them."""

from collections.abc import Sequence

import numpy as np

from conformance._audit.steps.assembly import replicas, stages
from conformance._audit.worker.recording.moments import COUNT, ROWS
from conformance._audit.worker.recording.record import Arrays, Step

Groups = list[list[int]]


def is_split(ranks: Sequence[Step]) -> bool:
    """True if the ranks hold parts of one model, and do not only share out its batch."""
    calls = [call for x in ranks for call in x.collectives]
    if any(stages(ranks)) or any("alltoall" in x["operator"].replace("_", "") for x in calls):
        return True
    if any(kind == "placed" for x in ranks for kind in x.sharing.values()):
        return True
    if any(count < x.sizes[k] and not x.sharing[k] for x in ranks for k, count in x.held.items()):
        return True
    # Tensor parallelism: other weights for one batch, with a collective inside a pass.
    pairs = [(x, y) for x in ranks for y in ranks if x.batch and _are_equal(x.batch, y.batch)]
    has_parts = any(not _are_equal(x.weights, y.weights) for x, y in pairs)
    is_bare = not any(kind for x in ranks for kind in x.sharing.values())
    return has_parts and is_bare and any(x["phase"] != "update" for x in calls)


def _are_equal(a: Arrays, b: Arrays) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(x, b[k]) for k, x in a.items())


class Copies:
    """By their first step: what is declared to be a copy, and what starts equal."""

    def __init__(self, ranks: Sequence[Step]) -> None:
        self._ranks = ranks
        self.groups = {name: self._equal(name) for x in ranks for name in x.sizes}
        self.unsure: set[str] = set()
        """Those that may be shards after all, as a norm's weight of ones may."""
        for name in {k for x in ranks for k in x.constant if not x.held}:
            self._reconsider(name)

    def _equal(self, name: str) -> Groups:
        found: Groups = []
        for shard in replicas(self._ranks, name):
            groups: Groups = []
            for rank in shard:
                own = [x for x in groups if any(self._are_copies(name, rank, i) for i in x)]
                groups = [x for x in groups if x not in own] + [sorted({rank}.union(*own))]
            found += groups
        return found

    def _are_copies(self, name: str, a: int, b: int) -> bool:
        first, second = self._ranks[a], self._ranks[b]
        if first.held or b in first.meshes.get(name, ()):
            return True
        return np.array_equal(first.weights.get(name, ()), second.weights.get(name, ()))

    def _reconsider(self, name: str) -> None:
        """A tensor of equal elements starts alike on all ranks, whether it is whole or a shard."""
        module, groups = name.rpartition(".")[0], self.groups[name]
        if all(self._is_whole(name, module, x) for x in groups):
            return
        constant = {k for x in self._ranks for k in x.constant}
        siblings = [k for k in self.groups if k.rpartition(".")[0] == module and k not in constant]
        if siblings:
            self.groups[name] = [
                x for x in self.groups[siblings[0]] if set(x) <= set().union(*groups)
            ]
        else:
            self.unsure.add(name)

    def _is_whole(self, name: str, module: str, group: list[int]) -> bool:
        """As declared, or since its module gives all those ranks one output of its width."""
        first, key = self._ranks[group[0]], f"{module}:output"
        if set(group) <= set(first.meshes.get(name, group[:1])):
            return True
        if (output := first.values.get(key)) is None:
            return False
        is_shared = all(np.array_equal(self._ranks[i].values.get(key, ()), output) for i in group)
        return is_shared and output[COUNT] / output[ROWS] == first.sizes[name]
