"""Putting the ranks' records of a step together, however they split the model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from conformance._audit.worker.recording.record import Step

_ARRAYS = (
    *("weights", "stale", "earlier", "summed", "ready", "unclipped", "applied", "updated"),
    *("old", "gradient", "new", "settled"),
)
_BY_NAME = (*_ARRAYS, "start", "buffers", "state", "sizes", "dtypes", "settings", "counts")
_OF_RANKS = ("sharing", "starts", "meshes", "held", "aliases")


def stages(ranks: Sequence[Step]) -> list[int]:
    """Each rank's place among those that pass activations along, one to one."""
    linked = [{rank, *x.peers} for rank, x in enumerate(ranks)]
    for _ in ranks:
        linked = [own.union(*(x for x in linked if x & own)) for own in linked]
    return [sorted(own).index(rank) for rank, own in enumerate(linked)]


class Assembly:
    """It gives a tensor one name on all ranks, as it finds them in their first step."""

    def __init__(self, first: Sequence[Step]) -> None:
        self.stages = stages(first)
        own = [self._own_names(x) for x in first]
        if all(x.held for x in first):
            self._names = _by_alias(first, own)
        elif any(self.stages):
            self._names = self._by_stage(first, own)
        else:
            self._names = [{k: k for k in names} for names in own]

    def _own_names(self, step: Step) -> list[str]:
        """A stage may keep the whole model, and run only its part."""
        idle = {k for k in step.sizes if k not in step.ready and any(self.stages)}
        return [k for k in step.aliases | step.start | step.sizes if k not in idle]

    def _by_stage(self, first: Sequence[Step], own: list[list[str]]) -> list[dict[str, str]]:
        """A weight that two stages have alike is tied, unless they were simply built alike."""
        holders = Counter(
            k for k, _ in {(k, i) for i, x in zip(self.stages, own, strict=True) for k in x}
        )
        found: list[dict[str, str]] = []
        known: dict[bytes, str] = {}
        for stage, step, names in zip(self.stages, first, own, strict=True):
            found.append({k: f"{k} (stage {stage})" if holders[k] > 1 else k for k in names})
            varied = {
                k: x.tobytes()
                for k, x in step.weights.items()
                if k in names and k not in step.constant
            }
            tied = {k: known[x] for k, x in varied.items() if x in known}
            if 2 * len(tied) <= len(varied) and len(set(tied.values())) == len(tied):
                found[-1] |= tied
            known = {x: found[-1][k] for k, x in varied.items()} | known
        return found

    def aligned(self, ranks: Sequence[Step]) -> list[Step]:
        """With those names, and with the gradients summed that are declared to be partial."""
        return [
            _with_names(_summed(x, ranks), {new: old for old, new in names.items()})
            for x, names in zip(ranks, self._names, strict=True)
        ]


def _by_alias(first: Sequence[Step], own: list[list[str]]) -> list[dict[str, str]]:
    """The script's own names, unless ranks use one name for different tensors."""
    pairs = {
        (k, x.aliases[k])
        for x, names in zip(first, own, strict=True)
        for k in names
        if k in x.aliases
    }
    is_clear = len(dict(pairs)) == len(pairs)
    common = {alias: name if is_clear else alias for name, alias in sorted(pairs, reverse=True)}
    return [
        {k: common[x.aliases[k]] for k in names if k in x.aliases}
        for x, names in zip(first, own, strict=True)
    ]


def _summed(step: Step, ranks: Sequence[Step]) -> Step:
    own = replace(step)
    for key, others in step.partial.items():
        table, _, name = key.partition(":")
        if name in getattr(own, table):
            total = sum(getattr(ranks[i], table).get(name, 0) for i in others)
            setattr(own, table, getattr(own, table) | {name: total})
    return own


def _with_names(step: Step, names: Mapping[str, str]) -> Step:
    own = renamed(step, names, (*_BY_NAME, *_OF_RANKS))
    own.guessed = [k for k, old in names.items() if old in step.guessed]
    own.constant = [k for k, old in names.items() if old in step.constant]
    return own


def renamed(step: Step, names: Mapping[str, str], tables: Sequence[str] = _BY_NAME) -> Step:
    """`names` has each present name by the new one."""
    own = replace(step, parts=[renamed_table(x, names) for x in step.parts])
    for key in tables:
        setattr(own, key, renamed_table(getattr(step, key), names))
    return own


def renamed_table(table: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {new: table[old] for new, old in names.items() if old in table}


def replicas(ranks: Sequence[Step], name: str) -> list[list[int]]:
    """The ranks that hold each shard of a parameter."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, step in enumerate(ranks):
        if name in step.sizes or name in step.starts:
            groups.setdefault(tuple(step.starts.get(name, ())), []).append(rank)
    return list(groups.values())


def whole(ranks: Sequence[Step]) -> Step:
    """Of aligned ranks. Shards are put together. Of replicas, the first stands for all."""
    step = replace(ranks[0], parts=[x for own in ranks for x in own.parts])
    step.draws = [x for own in ranks for x in own.draws]
    step.guessed = [x for own in ranks for x in own.guessed]
    for key in (*_BY_NAME, *_OF_RANKS, "modules") if len(ranks) > 1 else ():
        tables = [getattr(x, key) for x in ranks]
        joined = {name: x for table in tables for name, x in table.items()}
        joined |= {name: x for table in tables[::-1] for name, x in table.items()}
        for name in joined if key in (*_ARRAYS, "held") else ():
            joined[name] = sum(tables[first].get(name, 0) for first, *_ in replicas(ranks, name))
        setattr(step, key, joined)
    return step
