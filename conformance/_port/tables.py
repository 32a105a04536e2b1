"""Finding the tensors that the two models build differently, before any is copied."""

from collections.abc import Mapping

from conformance._core.text import some
from conformance._port.checks.pairing import Pairing
from conformance._port.checks.tables import Table, facing_tables
from conformance._port.client import PortClient
from conformance._port.trusted import LiveModel, StoredModel

_STATISTICS = ("running_mean", "running_var")


def differing_tables(
    side: PortClient, trusted: LiveModel | StoredModel, pairing: Pairing, names: Mapping[str, str]
) -> tuple[list[Table], list[str]]:
    """Those that a checkpoint would leave different, and notices of the others."""
    unsaved, kinds = side.unsaved(), pairing.theirs.tensors
    buffers = {
        own: other
        for own, other in pairing.tensors.items()
        if kinds[other].treatment == "buffer" and not other.endswith(_STATISTICS)
    }
    mine = {k: x for k, x in unsaved.items() if k not in pairing.tensors}
    mine |= side.read(list(buffers)) if buffers else {}
    theirs = trusted.unsaved | {name: trusted.weights[name] for name in buffers.values()}
    tables = [x for x in facing_tables(pairing, mine, theirs) if x.differs]
    saved = [x.mine for x in tables if x.mine not in unsaved and x.theirs not in trusted.unsaved]
    tables = [x for x in tables if x.mine not in saved and names.get(x.mine) != ""]
    drawn = side.drawn() if tables else []
    alike = trusted.drawn() if drawn and isinstance(trusted, LiveModel) else None
    random = [x.mine for x in tables if x.mine in drawn and (alike is None or x.theirs in alike)]
    notices = [
        f"{text}: {some(own)}"
        for text, own in (
            ("these buffers are built differently, and were copied as a checkpoint would", saved),
            ("these tensors are drawn at random, and no checkpoint carries them", random),
        )
        if own
    ]
    return [x for x in tables if x.mine not in random], notices
