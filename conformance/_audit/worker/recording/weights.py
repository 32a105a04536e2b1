"""Handing the trusted command's weights to another run, at the start of each step."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._core.text import some
from conformance._judge.pairing import Pairs, pair_forms, shifted_parents
from conformance._runtime.worker.channel import load_message, save_message


class Held(NamedTuple):
    values: Array
    role: str
    """ "trained", "frozen" or "buffer". What no optimizer holds is frozen."""


Model = Mapping[str, Held]


@dataclass(frozen=True)
class Handover:
    """Without a `source`, this is the trusted command, which saves its weights."""

    source: str = ""
    noise: float = 0.0
    """The largest share by which a weight is moved. The opposite one moves each the other way."""
    seed: int = 0
    reseed: bool = False
    """Each step gets other random numbers."""
    ranks: int = 1
    """Of the run that `source` is from. If it has several, each stands for the same rank here."""
    first: int = 0
    """The step that gets the weights of that run's first one."""
    saves: bool = True
    """Without a `source`: the weights are saved, and not only sketched."""

    def moved(self, held: Held, random: np.random.Generator) -> Array:
        if not self.noise or held.values.dtype.kind != "f":
            return held.values
        return np.asarray(held.values * (1 + self.noise * random.uniform(-1, 1, held.values.shape)))


def weights_path(folder: Path, rank: int, step: int) -> Path:
    return folder / f"weights-{rank}-{step}"


def save_weights(folder: Path, rank: int, step: int, model: Model) -> None:
    save_message(weights_path(folder, rank, step), model)


def load_weights(folder: Path, rank: int, step: int) -> dict[str, Held]:
    """Empty if the trusted command did not get so far."""
    path = weights_path(folder, rank, step)
    return {k: Held(*x) for k, x in load_message(path).items()} if path.exists() else {}


def match(mine: Model, theirs: Model) -> tuple[dict[str, str], bool]:
    """Their name for each tensor, and whether it was found by order.

    Each trained one of either side must have a partner of its shape.
    """
    trained, trusted = names_of(mine, "trained"), names_of(theirs, "trained")
    ways = list(product(prefixes(trained), prefixes(trusted)))
    tried = [_paired(mine, theirs, *way).by_name for way in ways]
    named = max(tried, key=lambda x: len(x.keys() & trained) + len({*x.values()} & {*trusted}))
    if {*trained} <= named.keys() and {*trusted} <= {*named.values()}:
        return named, False
    for roles in (("trained", "frozen", "buffer"), ("trained", "frozen"), ("trained",)):
        own, other = ({k: x[k] for k in names_of(x, *roles)} for x in (mine, theirs))
        by_name, _, by_order = _paired(own, other, *ways[tried.index(named)], shifted=True)
        # Order is evidence only if all that is left lines up, with nothing to spare.
        left = [k for k in own if k not in by_name], [k for k in other if k not in by_name.values()]
        if [by_order.get(k) for k in left[0]] == left[1]:
            found = by_name | by_order
            return {k: found[k] for k in own}, True
    lone = (
        some((f"{k} {list(side[k].values.shape)}" for k in names if k not in paired), 3)
        or "nothing"
        for side, names, paired in ((mine, trained, {*named}), (theirs, trusted, {*named.values()}))
    )
    raise CannotJudge(
        "the two models' parameters match neither by name nor by order and shape. "
        "Only the script has {}; only the trusted command has {}.".format(*lone)
    )


def names_of(model: Model, *roles: str) -> list[str]:
    return [k for k, x in model.items() if x.role in roles]


def prefixes(names: list[str]) -> Iterator[str]:
    """What a wrapper may have put before each of them."""
    words = names[0].split(".") if names else [""]
    for count in range(len(words)):
        yield "".join(f"{x}." for x in words[:count])


def _paired(
    mine: Model, theirs: Model, my_prefix: str, their_prefix: str, shifted: bool = False
) -> Pairs:
    """With `shifted`, a number in a name may be only a position."""
    names = {
        their_prefix + k[len(my_prefix) :] if k.startswith(my_prefix) else f"?{k}": k for k in mine
    }
    pairs = pair_forms(
        {renamed: mine[k].values.shape for renamed, k in names.items()},
        {k: x.values.shape for k, x in theirs.items()},
        shifted_parents(names, theirs) if shifted else (),
    )
    return Pairs(*({names[k]: x for k, x in own.items()} for own in pairs))


def module_pairs(aliases: Mapping[str, str], trusted: list[str]) -> Callable[[str], str | None]:
    """From the path of a module to that of the trusted one which has the same parameters.

    `aliases` pairs the trained ones, and `trusted` has all of that side's.
    """
    pairs = {"": ""}
    for mine, theirs in aliases.items():
        a, b = mine.split(".")[:-1], theirs.split(".")[:-1]
        pairs[".".join(a)] = ".".join(b)
        while a and b and a.pop() == b.pop():
            pairs[".".join(a)] = ".".join(b)

    @cache
    def paired(path: str) -> str | None:
        known = max((x for x in pairs if is_within(path, x)), key=len)
        other = ".".join(filter(None, (pairs[known], path.removeprefix(known).lstrip("."))))
        own = {x for k, x in aliases.items() if is_within(k, path)}
        return other if own == {x for x in trusted if is_within(x, other)} else None

    return paired


def is_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")
