"""No position reads its own label, padding or another document, and no sample reads another.

One further backward pass shows it. The gradient of one position's prediction must be zero at each
input that it may not read.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from conformance._audit.worker.invariants.invariant import Invariant
from conformance._audit.worker.invariants.modes import has_modes
from conformance._audit.worker.invariants.sequences import (
    Layout,
    documents_of,
    find_layout,
    padding_of,
)
from conformance._audit.worker.listener import Host, ModuleCall
from conformance._audit.worker.sites import Site
from conformance._core.audit import Loss, Observed, Tensors
from conformance._core.contract import Array
from conformance._core.controls import Modules

_LEAK = 1e-4
"""Of the largest gradient. Less may be rounding, as from a convolution by Fourier transform."""
_MOST_PROBES = 2
_MASKS = ("attention_mask", "padding_mask", "position_ids")
_FIXES = {
    "later positions, which hold its label": "Mask the attention causally",
    "padding that the mask hides": "Pass the mask to each layer that mixes positions",
    "the document before a reset of position_ids": "Give no attention mask of ones beside those",
    "other samples": "Check which axis is taken for the batch",
}
_LATER, _PADDING, _DOCUMENT, _SAMPLES = _FIXES


class _Output(NamedTuple):
    module: Any
    edge: Any
    shape: tuple[int, ...]
    source: Any = None
    """The edge of its input, if that has the same samples and positions."""
    caller: Any = None


class _Probe(NamedTuple):
    modules: Modules
    site: Site
    end: Any
    row: tuple[Any, ...]
    """Of one position's prediction."""
    outputs: list[_Output]
    """Those that are laid out as the tokens, the earliest first."""
    axes: tuple[int, ...]
    place: tuple[int, ...]
    """The axes of the samples and positions there, and that position."""
    forbidden: dict[str, Array]
    predicts_next: bool


@dataclass
class _Pass:
    """Since the last backward pass."""

    outputs: list[_Output] = field(default_factory=list)
    tokens: list[tuple[Array, int]] = field(default_factory=list)
    """Of each embedding, with the number of outputs before its own."""
    arguments: dict[str, Array] = field(default_factory=dict)
    mixes_samples: bool = False
    is_plain: bool = True
    """It has no custom backward, compiled graph or recomputed region."""


class InformationFlow(Invariant):
    name, kind = "leak", "information flow"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._pass = _Pass()
        self._probe: _Probe | None = None
        self._covered: set[str] = set()
        self._probes = 0

    @property
    def _is_wanted(self) -> bool:
        return self._probes < _MOST_PROBES and not self.audit.in_backward

    def entering(self, call: ModuleCall) -> None:
        if self._is_wanted:
            masks = {k: x for k, x in call.arguments.items() if str(k).endswith(_MASKS)}
            call.kept[self] = {k: np.array(x) for k, _, x in call.tensors(masks) if x.ndim == 2}

    def left(self, call: ModuleCall) -> None:
        own = self._pass
        if self not in call.kept or not call.output or not self.audit.in_audited_step:
            return
        tensor, values = call.output
        is_tracked = call.modules.needs_gradient(tensor)
        if "Embedding" in type(call.module).__name__:
            for _, _, tokens in list(call.tensors(call.arguments))[:1]:
                if tokens.dtype.kind == "i" and tokens.ndim == 2:
                    own.tokens.append((np.array(tokens), len(own.outputs)))
        if not is_tracked:
            return
        shape, edge = tuple(values.shape), call.modules.edge
        inputs = (x for x, y in call.activations(call.arguments) if y.shape[:2] == shape[:2])
        source = next((edge(x) for x in inputs if call.modules.needs_gradient(x)), None)
        caller = call.caller and call.caller.module
        own.outputs.append(_Output(call.module, edge(tensor), shape, source, caller))
        is_norm = "BatchNorm" in type(call.module).__name__
        own.mixes_samples |= is_norm and (call.module.training or not has_modes(call.module))
        while call:
            own.arguments |= call.kept.get(self, {})
            call = call.caller  # type: ignore[assignment]

    def called(self, call: Observed, outputs: Tensors) -> None:
        self._pass.is_plain &= call.kind == "operator"
        self._pass.mixes_samples |= "batch_norm" in call.operator

    def loss(self, loss: Loss, modules: Modules) -> None:
        own, prediction = self._pass, loss.prediction
        if self._probe or not self._is_wanted or not modules.needs_gradient(prediction):
            return
        labels = modules.read(loss.target) if loss.kind in ("cross_entropy", "nll") else None
        if labels is not None and labels.dtype.kind == "i":
            self._probe = self._of_tokens(loss, modules, np.asarray(labels).ravel())
        if not self._probe and not own.mixes_samples:
            self._probe = self._of_samples(loss, modules)
        if self._probe and self._probe.forbidden.keys() <= self._covered:
            self._probe = None

    def _of_tokens(self, loss: Loss, modules: Modules, labels: Array) -> _Probe | None:
        own, shape = self._pass, list(loss.prediction.shape)
        found = [
            (find_layout(x, labels, labels != loss.ignored), x, i) for x, i in own.tokens[::-1]
        ]
        usable = sorted((x for x in found if x[0]), key=lambda x: not x[0].predicts_next)  # type: ignore[union-attr]
        if not usable or len(shape) < 2:
            return None
        layout, given, start = usable[0]
        assert layout
        outputs = [x for x in own.outputs[start:] if x.shape[:2] == given.shape and x.shape[2:]]
        if not outputs or not (place := _chosen(layout, own.arguments)):
            return None
        forbidden = dict(_forbidden(layout, own.arguments, place))
        if own.mixes_samples:
            forbidden = {}
        axis = loss.axis % len(shape)
        index: list[Any] = list(
            map(int, np.unravel_index(layout.places[place], shape[:axis] + shape[axis + 1 :]))
        )
        index.insert(axis, slice(None))
        end, axes = modules.edge(loss.prediction), (1, 0) if layout.is_time_first else (0, 1)
        return _Probe(
            modules,
            self.audit.site(),
            end,
            tuple(index),
            outputs,
            axes,
            place,
            forbidden,
            layout.predicts_next,
        )

    def _of_samples(self, loss: Loss, modules: Modules) -> _Probe | None:
        """If the model gives one row for each, and their axis is known by its length alone."""
        shape, outputs = tuple(loss.prediction.shape), self._pass.outputs
        if not shape or shape[0] < 2 or shape[0] in shape[1:] or not outputs:
            return None
        first, last = outputs[0].shape, outputs[-1].shape
        if (
            len(first) < 3
            or first[0] != shape[0]
            or first.count(shape[0]) > 1
            or np.prod(last) != np.prod(shape)
        ):
            return None
        outputs = [x for x in outputs if x.shape[0] == shape[0]]
        forbidden, end = {_SAMPLES: np.arange(shape[0]) > 0}, modules.edge(loss.prediction)
        return _Probe(modules, self.audit.site(), end, (0,), outputs, (0,), (0,), forbidden, False)

    def backward_began(self) -> None:
        own, probe, self._pass, self._probe = self._pass, self._probe, _Pass(), None
        if not probe or not own.is_plain:
            return
        self._probes += 1
        shares = _shares(probe, probe.end, probe.row)
        self.was_checked |= shares is not None
        self._covered |= probe.forbidden.keys()
        for what in [k for k, x in (shares or {}).items() if x > _LEAK][:1]:
            assert shares
            self._report(probe, what, shares[what])

    def step_began(self) -> None:
        if not self.audit.events.running:
            self._pass, self._probe = _Pass(), None

    def _report(self, probe: _Probe, what: str, share: float) -> None:
        index = tuple(probe.place[probe.axes.index(i)] for i in range(len(probe.axes)))

        def leaks(edge: Any) -> bool:
            return edge is not None and (_shares(probe, edge, index) or {}).get(what, 0) > _LEAK

        module = None
        if first := next((x for x in probe.outputs[1:] if leaks(x.edge)), None):
            # If its input leaks already, the code around it has mixed the positions.
            is_callers = first.caller is not None and leaks(first.source)
            module = first.caller if is_callers else first.module
        where = f"from {self.ledger.names.of(module)} on, " if module is not None else ""
        who = (
            f"position {probe.place[1]} of sample {probe.place[0]}"
            if probe.place[1:]
            else "sample 0"
        )
        measured = f"their gradient is {share:.2g} of the largest"
        text = f"{where}{who} reads {what}: {measured}. {_FIXES[what]}"
        site = probe.site._replace(module=module)
        if probe.predicts_next:
            self.contradiction("forward", text, site)
        else:
            self.suspicion(text, site)


def _chosen(layout: Layout, arguments: dict[str, Array]) -> tuple[int, int] | None:
    """The position with a label that has the most kinds of input which it may not read."""
    padding, documents = padding_of(arguments, layout), documents_of(arguments, layout)
    length = layout.tokens.shape[1]
    middle = 1 - np.abs(np.arange(length) / length - 0.5)
    has_later = np.flip(np.flip(~padding, 1).cumsum(1), 1) > 1
    score = 4 * has_later + 2 * (documents > 0) + padding.any(1, keepdims=True) + middle / 2
    score = np.where((layout.places >= 0) & ~padding, score, -1)
    sample, position = np.unravel_index(score.argmax(), score.shape)
    return (int(sample), int(position)) if score.max() >= 0 else None


def _forbidden(
    layout: Layout, arguments: dict[str, Array], place: tuple[int, int]
) -> Iterator[tuple[str, Array]]:
    samples, positions = np.indices(layout.tokens.shape)
    padding, documents = padding_of(arguments, layout), documents_of(arguments, layout)
    is_own = samples == place[0]
    kinds = {
        _SAMPLES: ~is_own,
        _LATER: is_own & (positions > place[1]) & layout.predicts_next,
        _PADDING: is_own & padding,
        _DOCUMENT: is_own & (documents < documents[place]) & ~padding,
    }
    yield from ((name, x) for name, x in kinds.items() if x.any())


def _shares(probe: _Probe, end: Any, index: tuple[Any, ...]) -> dict[str, float] | None:
    """For each kind of input that it may not read, its gradient's share of the largest."""
    slopes = probe.modules.slopes(end, index, [probe.outputs[0].edge])
    if not slopes or slopes[0] is None:
        return None
    sizes = np.moveaxis(np.asarray(slopes[0]), probe.axes, range(len(probe.axes)))
    sizes = sizes.reshape(*sizes.shape[: len(probe.axes)], -1).max(-1)
    if not 0 < sizes.max() < np.inf:
        return None
    return {name: float(sizes[x].max() / sizes.max()) for name, x in probe.forbidden.items()}
