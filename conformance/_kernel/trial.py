"""One case: the kernel in its own dtypes, both ways, against its reference in float64."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from conformance._audit.worker.blame import Blame
from conformance._audit.worker.calls import CallJudge
from conformance._audit.worker.functions.invocation import coarsest, wide_form
from conformance._audit.worker.kernels.references import REFERENCE
from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.sites import Names
from conformance._core.audit import Observed, Tensors
from conformance._kernel.kits import KernelKit
from conformance._kernel.space import GRADIENT, Input, Space
from conformance._spec.operator_spec import Case, representable
from conformance._spec.precision import PRECISIONS
from conformance._spec.strides import laid_out

_REFUSALS = (AssertionError, ValueError, NotImplementedError, RuntimeError)
"""How a kernel says that it does not take an input, as its own checks and the framework's do."""


_NOT_FINITE = "they overflow, are never written, or are read from outside a tensor"


@dataclass
class Outcome:
    word: str
    """"right", "wrong", "undecided", "refused" by the kernel, or "invalid" for its reference."""
    lines: dict[str, str] = field(default_factory=dict)
    without_gradient: list[str] = field(default_factory=list)
    """The inputs to which it gave none, where the reference does."""
    has_backward: bool = False
    phase: str = ""
    """Of a wrong result. Empty for another fault, such as an exception."""


class _Ends(Exception):
    """With the outcome."""


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]


@dataclass(frozen=True)
class Trial:
    kit: KernelKit
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    space: Space
    needs_backward: bool
    """The example says which inputs need a gradient."""

    def __call__(self, case: Case) -> Outcome:
        try:
            with np.errstate(all="ignore"):
                return self._judged(case, self.space.arguments(case))
        except _Ends as end:
            outcome: Outcome = end.args[0]
            return outcome

    def _judged(self, case: Case, arguments: list[Any]) -> Outcome:
        inputs = [x for x in arguments if isinstance(x, Input)]
        arrays, run = [x.values for x in inputs], partial(self._exactly, arguments)
        try:
            expected = run(arrays)
        except Exception as error:
            return Outcome("invalid", {"error": _described(error)})
        with self.kit.guarding() as overrun, self.kit.inner_precisions() as inner:
            outputs, dtype, given, found = self._as_it_is(case, arguments, expected)
        dtype = coarsest([dtype, *inner])
        if overrun:
            text = f"it writes beyond the end of a tensor of shape {list(overrun[0])}"
            return Outcome("wrong", {"wrong": text})
        if len(outputs) < len(expected) or not expected:
            text = f"it returns {len(outputs)} tensors, and its reference {len(expected)}"
            return Outcome("wrong", {"wrong": text})
        names = [x.name for x in inputs]
        call = Observed(
            operator="", kind="function", inputs=arrays, names=names, dtype=dtype, run=run
        )
        call.meaning, ledger = REFERENCE, Ledger(Names([], tuple))
        judge = CallJudge(ledger, Blame(ledger))
        _require_finite("forward", dict(enumerate(outputs)), dict(enumerate(expected)), dtype, [])
        judge.judge("forward", call, outputs[: len(expected)])
        missing = []
        if found and not ledger.findings:
            slopes = dict(zip(found, run(arrays, given, list(found)), strict=True))
            missing = [i for i, x in found.items() if x is None and slopes[i] is not None]
            missing = [] if self.needs_backward else [i for i in missing if i != min(found)]
            found = {i: x for i, x in found.items() if i not in missing}
            _require_finite("backward", found, slopes, dtype, names)
            judge.judge("backward", call, given, found)
        return _outcome(ledger, [names[i] for i in missing], bool(found))

    def _as_it_is(
        self, case: Case, arguments: list[Any], expected: Tensors
    ) -> tuple[list[Any], str, list[Any], dict[int, Any]]:
        """Its outputs and precision, the outputs' gradients, and the inputs'."""
        kit, inputs = self.kit, [x for x in arguments if isinstance(x, Input)]
        leaves = [kit.make(x.values, *x.form) for x in inputs]
        with kit.modes(True, None):
            try:
                # A kernel may work in place, which a leaf does not allow.
                own = [y if x.form[2] else y.clone() for x, y in zip(inputs, leaves, strict=True)]
                results = self._tensors(self.kernel(*_filled(arguments, own)))
            except Exception as error:
                word = "refused" if isinstance(error, _REFUSALS) else "wrong"
                raise _Ends(Outcome(word, {"wrong": f"it raises {_described(error)}"})) from None
            outputs, forms = [kit.read(y) for y in results], [kit.form(y) for y in results]
            dtype = coarsest([x[0] for x in (*forms[: len(expected)], *(x.form for x in inputs))])
            trained = [i for i, x in enumerate(inputs) if x.form[3]]
            ends = [i for i, form in enumerate(forms[: len(expected)]) if form[3]]
            if not ends or not trained:
                if trained and self.needs_backward:
                    raise _Ends(Outcome("wrong", {"wrong": "no output of it needs a gradient"}))
                return outputs, dtype, [], {}
            random, tensors = np.random.default_rng([case.seed, len(arguments)]), []
            given: list[Any] = [None] * len(expected)
            for i in ends:
                dy = representable(random.standard_normal(outputs[i].shape), forms[i][0])
                strides = self.space.strides(case, GRADIENT, dy.shape)
                given[i] = laid_out(dy, strides) if strides else dy
                tensors.append(kit.make(given[i], *forms[i][:2], strides, False))
            try:
                found = kit.gradients(
                    [results[i] for i in ends], tensors, [leaves[i] for i in trained]
                )
                gradients = [None if x is None else kit.read(x) for x in found]
            except Exception as error:
                word = (
                    "refused" if isinstance(error, _REFUSALS) and case.strided == GRADIENT else ""
                )
                lines = {"wrong": f"its backward raises {_described(error)}"}
                raise _Ends(Outcome(word or "wrong", lines)) from None
        return outputs, dtype, given, dict(zip(trained, gradients, strict=True))

    def _exactly(
        self,
        arguments: list[Any],
        arrays: Tensors,
        gradients: Any = None,
        wanted: Sequence[int] = (),
        narrow: bool = False,
    ) -> list[Any]:
        """`Observed.run`."""
        kit = self.kit
        forms = [wide_form(x.form, "", narrow) for x in arguments if isinstance(x, Input)]
        leaves = [kit.make(x, *forms[i][:3], i in wanted) for i, x in enumerate(arrays)]
        with kit.modes(gradients is not None, None):
            copies = [x.clone() for x in leaves]
            with nullcontext() if narrow else kit.widening():
                outputs = self._tensors(self.reference(*_filled(arguments, copies)))
            if gradients is None:
                return [kit.read(y) for y in outputs]
            pairs = zip(outputs, gradients, strict=True)
            used = [(y, dy) for y, dy in pairs if dy is not None and kit.is_trained(y)]
            if not used:
                return [None] * len(wanted)
            given = [kit.make(dy, *kit.form(y)[:2], None, False) for y, dy in used]
            found = kit.gradients([y for y, _ in used], given, [leaves[i] for i in wanted])
        return [None if x is None else kit.read(x) for x in found]

    def _tensors(self, result: Any) -> list[Any]:
        if isinstance(result, self.kit.tensor_type):
            return [result]
        is_sequence = hasattr(result, "__iter__") and not isinstance(result, str | np.ndarray)
        return [x for part in result for x in self._tensors(part)] if is_sequence else []


def _filled(arguments: list[Any], tensors: list[Any]) -> list[Any]:
    left = iter(tensors)
    return [next(left) if isinstance(x, Input) else x for x in arguments]


def _require_finite(
    phase: str, found: dict[int, Any], expected: dict[int, Any], dtype: str, names: list[str]
) -> None:
    """In an audit, the search for the first NaN does this."""
    for i, x in found.items():
        right = expected.get(i)
        if x is None or right is None or x.shape != right.shape:
            continue
        spoilt = ~np.isfinite(x) & (np.abs(right) < PRECISIONS[dtype].largest / 2)
        if spoilt.any():
            place = tuple(np.argwhere(spoilt)[0].tolist())
            what = f"the gradient of {names[i]}" if names else f"output {i}" if i else "the output"
            text = f"{phase}: {what} is {x[place]} at {list(place)}, not {right[place]:.6g}"
            cause = f"{spoilt.sum()} of {x.size} elements are not finite: {_NOT_FINITE}"
            raise _Ends(Outcome("wrong", {"wrong": text, "cause": cause}, phase=phase))


def _outcome(ledger: Ledger, missing: list[str], has_backward: bool) -> Outcome:
    for x in ledger.findings[:1]:
        lines = {"wrong": f"{x.phase}: {x.context}"}
        lines |= {"error": f"{x.error:.1e}, allowed {x.allowed:.1e}", "cause": x.cause}
        return Outcome("wrong", lines, phase=x.phase)
    doubts = [x.text for x in ledger.ill_conditioned.values()]
    doubts += [x.why for x in ledger.coverage().values() if not x.is_sharp]
    if doubts:
        return Outcome("undecided", {"doubt": f"it {doubts[0].strip()}"})
    return Outcome("right", {}, missing, has_backward)
