"""Counting how sharply a port's tensors were judged."""

from collections.abc import Iterable
from dataclasses import replace

from conformance._core.coverage import PHASES, Coverage, count, sharp_error, worst
from conformance._port.worker.points import MODEL, THE_LOSS

_DTYPE = "float32"
"""A port runs in this or in float64, and sharp means the same in both."""


class Tally:
    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}
        """By phase, the points and tensors that there are to judge."""
        self._resolutions: dict[str, dict[str, float]] = {x: {} for x in PHASES}
        self._loose: dict[str, list[str]] = {x: [] for x in PHASES}
        self._missed: dict[str, list[str]] = {x: [] for x in PHASES}

    def judged(self, phase: str, name: str, resolution: float, why: str = "") -> None:
        """`resolution` is the least relative error that fails it; `why` that may be too large."""
        self.names.setdefault(phase, []).append(name)
        self._resolutions[phase][name] = resolution
        if not resolution <= sharp_error(_DTYPE):
            self._loose[phase].append(why)

    def missed(self, phase: str, names: Iterable[str], why: str) -> None:
        """Those that have been judged stay so."""
        for name in (x for x in names if x not in self._resolutions[phase]):
            self.names.setdefault(phase, []).append(name)
            self._missed[phase].append(why)

    def coverage(self, check: str) -> Coverage:
        found: Coverage = {}
        for phase in (x for x in PHASES if x in self.names):
            resolutions = {describe_tensor(k): x for k, x in self._resolutions[phase].items()}
            names = list(dict.fromkeys(map(describe_tensor, self.names[phase])))
            loose, missed = (
                ", or ".join(dict.fromkeys(x[phase])) for x in (self._loose, self._missed)
            )
            own = count(resolutions, _DTYPE, check, loose, names)
            found[phase] = replace(own, why=f"{own.why}, as {missed}") if missed else own
        return found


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
