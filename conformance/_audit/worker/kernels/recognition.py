"""Which formula a custom kernel computes, by its results and never by its name.

The script's own values may fit several, as a weight of ones does. So the kernel is also called on
other values of the same shapes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from conformance._audit.worker.kernels import activations, losses, mixing, norms, policies
from conformance._audit.worker.kernels.formula import Formula, Signature, Tensor, ones_where, places
from conformance._core.kernel import Kernel, Meaning
from conformance._judge.rounding import few_roundings, is_short

_FAMILIES = (
    activations.activations,
    *(norms.norms, norms.shares),
    *(mixing.products, mixing.rotations, mixing.attentions, mixing.mixtures),
    *(losses.cross_entropies, losses.divergences, policies.policies),
)
_RESEMBLES = 0.05
_LEAST_BLOCK = 8


@dataclass(frozen=True)
class _Candidate:
    formula: Formula
    operands: Sequence[int]

    def bound(self, function: Any, shapes: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        """As a function of all the kernel's inputs, whose outputs have these shapes."""
        operands = self.operands

        def outputs(inputs: Sequence[Any]) -> list[Any]:
            result = function(*(inputs[i] for i in operands))
            results = result if isinstance(result, tuple) else (result,)
            return [y.reshape(list(shapes[i])) for i, y in enumerate(results)]

        return outputs

    def results(self, call: Kernel) -> list[Any]:
        """None of them, if the formula does not take those tensors."""
        try:
            return self.bound(self.formula.function, _shapes(call))(call.inputs)
        except Exception:
            return []

    def error(self, call: Kernel) -> float:
        pairs = zip(call.outputs, self.results(call), strict=False)
        return max((_error(*pair) for pair in pairs), default=math.inf)

    def meaning(self, call: Kernel, slip: str = "") -> Meaning:
        formula = self.formula
        function = formula.meant if formula.slip else formula.function
        own = self.bound(function, _shapes(call))
        return Meaning(formula.name, own, len(own(call.inputs)), slip or formula.slip)


class Recogniser:
    def __init__(self) -> None:
        self._known: dict[str, _Candidate] = {}
        self._unknown: set[tuple[str, ...]] = set()
        self.resemblances: dict[str, str] = {}
        """By the name of a kernel that was not recognised, the formula that comes close."""

    def recognise(self, call: Kernel) -> Meaning | None:
        settings = {k: x for k, x in call.settings.items() if isinstance(x, int | float | str)}
        key = f"{call.name} {settings} {call.dtype} {call.operands}"
        if (known := self._known.get(key)) and _fits(known.error(call), call):
            return known.meaning(call)
        attempt = key, str([x.shape for x in call.inputs])
        if not call.outputs or attempt in self._unknown or not (candidates := _candidates(call)):
            return None
        try:
            probe = _probed(call, _near)
        except Exception:
            return None
        if found := _best(candidates, probe, call) or _best_at_unit_size(candidates, call):
            self._known[key] = found
            return found.meaning(call)
        right = [x for x in candidates if not x.formula.slip]
        if slipped := _without_strides(right, call) or _without_tail(right, call, probe):
            return slipped
        self._unknown.add(attempt)
        errors = ((x.error(call), x.formula.name) for x in right)
        error, name = min(errors, default=(math.inf, ""))
        if error < _RESEMBLES:
            self.resemblances[call.name] = f"{100 * error:.2g}% from {name}"
        return None


def _shapes(call: Kernel) -> list[tuple[int, ...]]:
    return [tuple(y.shape) for y in call.outputs]


def _is_real(x: Tensor) -> bool:
    return "float" in str(x.dtype)


def _candidates(call: Kernel) -> list[_Candidate]:
    found = []
    choices = {tuple(call.operands), tuple(i for i in call.operands if i not in call.written)}
    for operands in sorted(choices):
        floats = [i for i in operands if _is_real(x := call.inputs[i]) or "complex" in str(x.dtype)]
        others = [i for i in operands if i not in floats]
        first, second = ([tuple(call.inputs[i].shape) for i in own] for own in (floats, others))
        signature = Signature(first, second, _shapes(call)[0], call.settings, call.attention)
        if floats and signature.floats[0] and signature.output.count(0) == 0:
            formulas = (x for family in _FAMILIES for x in family(signature))
            found += [_Candidate(x, [*floats, *others]) for x in formulas]
    return found


def _error(found: Tensor, expected: Tensor) -> float:
    """Relative, in L2. Equal infinities agree, and results that are all zero show nothing."""
    found = found.to(expected.dtype)
    gap = (found - expected).masked_fill(found == expected, 0)
    size = _rms(expected.masked_fill(expected.abs() == math.inf, 0))
    error = _rms(gap) / size if size else math.inf if _rms(gap) else 0.0
    return math.inf if math.isnan(error) else error


def _rms(x: Tensor) -> float:
    return math.sqrt(float((x * x).mean()))


def _fits(error: float, call: Kernel) -> bool:
    return error <= few_roundings(call.dtype)


def _noise(like: Tensor, number: int) -> Tensor:
    """Between -1 and 1, from no generator."""
    at = places(like, math.prod(like.shape)).reshape(list(like.shape))
    return ((at + number + 1).sin() * 43758.5).sin()


def _near(x: Tensor, number: int) -> Tensor:
    """Signs, zeros and equal values stay, as in a mask or a table, unless all are equal."""
    if float(x.max()) == float(x.min()):
        return x + _noise(x, number) / 4
    return x * (1 + ((x.abs().clip(1e-300, 1e300).log() + number) * 43758.5).sin() / 2)


def _probed(call: Kernel, change: Callable[[Tensor, int], Tensor]) -> Kernel:
    given = [change(x, i) if _is_real(x) else x for i, x in enumerate(call.inputs)]
    inputs, outputs = call.again(given)
    return replace(call, inputs=inputs, outputs=outputs)


def _best(candidates: list[_Candidate], probe: Kernel, call: Kernel) -> _Candidate | None:
    """Of those that fit the `probe`: a right one before a slip, and then the one that explains the
    most outputs, and the nearest."""
    if not _rms(probe.outputs[0] * 1.0):
        return None
    for is_slip in (False, True):
        errors = ((x, x.error(probe)) for x in candidates if bool(x.formula.slip) == is_slip)
        if fitting := [(x, error) for x, error in errors if _fits(error, probe)]:
            ranks = [(-len(x.results(probe)), error + x.error(call)) for x, error in fitting]
            return fitting[ranks.index(min(ranks))][0]
    return None


def _best_at_unit_size(candidates: list[_Candidate], call: Kernel) -> _Candidate | None:
    """A 16-bit kernel that lacks an upcast may overflow only on the script's values."""
    scale_free = [x for x in candidates if x.formula.is_scale_free]
    if not scale_free or not is_short(call.dtype):
        return None
    return _best(scale_free, _probed(call, _noise), call)


def _without_strides(candidates: list[_Candidate], call: Kernel) -> Meaning | None:
    misread = replace(call, inputs=call.unstrided)
    found = _best(candidates, misread, misread) if call.unstrided else None
    slip = "it reads a strided input as if that were contiguous"
    return found.meaning(call, slip) if found else None


def _without_tail(candidates: list[_Candidate], call: Kernel, probe: Kernel) -> Meaning | None:
    for candidate in candidates:
        if slips := [x for x in _tails(candidate, probe) if x in _tails(candidate, call)]:
            return candidate.meaning(call, slips[0])
    return None


def _tails(candidate: _Candidate, call: Kernel) -> Iterator[str]:
    """How its first output is right up to the end of a block, and wrong from there on."""
    for found, expected in zip(call.outputs[:1], candidate.results(call), strict=False):
        allowed = few_roundings(call.dtype) * 4 * (expected.abs() + _rms(expected))
        wrong = 1 - ones_where((found.to(expected.dtype) - expected).abs() <= allowed, expected)
        rows = wrong.reshape([-1, wrong.shape[-1] if wrong.ndim else 1])
        along = {"element": wrong.reshape([-1]), "row": rows.mean(1), "column": rows.mean(0)}
        for what, shares in along.items():
            size, start = shares.shape[0], int((shares.cumsum(0) == 0).sum())
            if _is_end_of_block(start, size) and float(shares[start:].mean()) > 0.25:
                yield f"it is wrong from {what} {start} of {size} on, where a block ends"
            elif _LEAST_BLOCK <= start == size - 1 and _is_unwritten(found, wrong):
                yield f"it leaves out its last {what}"


def _is_unwritten(found: Tensor, wrong: Tensor) -> bool:
    """A last element or row that holds anything but zeros may well be meant."""
    return not float((found.to(wrong.dtype) * wrong).abs().sum())


def _is_end_of_block(start: int, size: int) -> bool:
    """Of the last whole one, or of the first. Two halves may well be meant to differ."""
    block = start & -start
    is_last, is_first = size - start < block, start == block
    return block >= _LEAST_BLOCK and start < size != 2 * start and (is_last or is_first)
