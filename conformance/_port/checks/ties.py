"""Weights that have several names, such as an embedding that is also the head."""

from collections.abc import Mapping
from typing import NamedTuple

from conformance._core.coverage import Phase
from conformance._port.files.survey import Survey


class Mismatch(NamedTuple):
    """A fault in what weights the port has. It accounts for these tensors of each side."""

    phase: Phase
    where: str
    cause: str
    mine: tuple[str, ...] = ()
    theirs: tuple[str, ...] = ()


def with_aliases(survey: Survey) -> Survey:
    """As if each layer that borrows a weight had its own."""
    tied = (survey.tied or {}).items()
    own = {k: survey.tensors[x] for k, x in tied if k.rpartition(".")[0] in survey.layers}
    return survey.but(tensors=survey.tensors | own) if own else survey


def tie(
    pairs: Mapping[str, str], mine: Survey, theirs: Survey
) -> tuple[dict[str, str], dict[str, str], list[Mismatch]]:
    """The pairs under their first names, the port's spare copies, and the ties that differ."""
    own, other = mine.tied or {}, theirs.tied or {}
    tensors, copies, mismatches = dict[str, str](), dict[str, str](), []
    for a, b in sorted(pairs.items(), key=lambda x: (x[0] in own) + (x[1] in other)):
        first, trusted = own.get(a, a), other.get(b, b)
        if tensors.get(first, trusted) != trusted:
            cause = f"it is tied to {first}, and its pair is not tied"
            mismatches.append(Mismatch("backward", a, cause, (first,), (trusted,)))
        elif first not in tensors and b in other and trusted in tensors.values():
            copies[first] = trusted
            twin = next(name for name, x in tensors.items() if x == trusted)
            cause = f"the weights are not tied: its pair is one tensor with {trusted}"
            mismatches.append(Mismatch("backward", a, cause, (first, twin)))
        else:
            tensors[first] = trusted
    order = {own.get(name, name): index for index, name in reversed(list(enumerate(pairs)))}
    return dict(sorted(tensors.items(), key=lambda x: order[x[0]])), copies, mismatches
