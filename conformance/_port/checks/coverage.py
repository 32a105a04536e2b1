"""A port's coverage: its points in words, and one check limited by another."""

from dataclasses import replace

from conformance._core.coverage import Coverage, worst
from conformance._port.worker.points import MODEL, THE_LOSS


def limited(coverage: Coverage, by: Coverage) -> Coverage:
    """What one check shows if it holds only as far as another does."""
    found, least = dict(coverage), worst([coverage, by])
    for phase in coverage.keys() & by.keys():
        own = coverage[phase]
        sharp = own.is_sharp and by[phase].is_sharp
        found[phase] = replace(own, resolution=least[phase].resolution) if sharp else least[phase]
    return found


def describe_tensor(name: str) -> str:
    """A point in words. A weight or a buffer keeps its name."""
    if name.count("/") < 3 or name == THE_LOSS:
        return name.replace(THE_LOSS, "the loss")
    layer, call, side, index = name.rsplit("/", 3)
    text = side + f" {index}" * (index != "0")
    text += f" of {'the model' if layer in (MODEL, '') else layer}"
    return text + f" in its call number {int(call) + 1}" * (call != "0")
