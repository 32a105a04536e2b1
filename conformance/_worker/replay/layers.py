"""Replaying the network: outputs, the loss, buffers and gradients, one layer at a time.

Each layer is fed what the *reference's* graph says it should be fed, so wrong wiring shows too.
A tensor that the target hides is derived, and its uncertainty joins the next layer's bound.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._core.contract import Batch, Taps
from conformance._core.layers import IMAGES, LOGITS
from conformance._spec.call import Call, TensorCheck
from conformance._spec.models.network import Node
from conformance._spec.reference import operators as ops
from conformance._spec.winograd import may_use_winograd
from conformance._worker.replay.bounds import Bounds, open_choices, undecided
from conformance._worker.replay.winograd import shows_winograd, winograd_allowance

# A compiler may recompute these from a copy of their input that was rounded another way.
_FUSIBLE = (ops.ReLU, ops.Add, ops.MaxPool, ops.GlobalAveragePool)
_RECENT = 24


class NetworkReplay:
    """`forward` comes first. Each method yields claims, or rival claims about one tensor."""

    def __init__(
        self,
        layers: list[Node],
        bounds: Bounds,
        state: Mapping[str, Array],
        batch: Batch,
        taps: Taps,
        device: str = "cpu",
    ) -> None:
        self._layers, self._bounds, self._state, self._taps = layers, bounds, state, taps
        self._labels, self._device = batch.labels, device
        self._outputs = {IMAGES: batch.images, **taps.outputs}
        self._slack: dict[str, Any] = {IMAGES: 0.0}
        self._open: dict[str, Array] = {}
        self.derived: set[str] = set()
        self.winograd: set[str] = set()
        """The convolutions that had a result held to that algorithm's bound."""

    def forward(self, phase: str) -> Iterator[TensorCheck]:
        recent: dict[str, Array] = {}
        last_user = {name: layer for layer in self._layers for name in layer.inputs}
        for layer in self._layers:
            call = Call(layer.operator, "forward", self._arguments(layer))
            expected = call()
            allowed = self._bounds.forward(layer.operator, *call.arguments.values())
            allowed = allowed + self._bounds.tiny
            if isinstance(layer.operator, _FUSIBLE):
                allowed = allowed + layer.operator.forward(
                    *map(self._slack.__getitem__, layer.inputs)
                )
            else:
                allowed = allowed + self._inherited(call, expected, self._hidden_slack(layer))
            if self._may_use_winograd(layer):
                tapped = self._outputs.get(layer.name)
                allowed = self._for_its_algorithm(layer, call, tapped, expected, allowed)
            self._slack[layer.name] = allowed.astype(np.float32)
            self._note_choices(layer)
            for name in layer.inputs:
                if last_user[name] is layer and name not in self.derived:
                    del self._slack[name]
            if layer.name in self._outputs:
                found = self._outputs[layer.name]
                own = {name: self._state[name] for name in layer.buffers}
                yield TensorCheck(
                    phase, layer.name, "output", found, expected, allowed, call, recent | own
                )
            else:
                self._outputs[layer.name] = expected
                self.derived.add(layer.name)
            recent = dict([*recent.items(), (layer.name, self._outputs[layer.name])][-_RECENT:])

    def loss(self, phase: str, found: float) -> TensorCheck:
        call = Call(ops.CrossEntropy(), "forward", self._loss_arguments())
        allowed = self._bounds.forward(call.operator, *call.arguments.values())
        allowed += 2 * self._slack[LOGITS].max() * (LOGITS in self.derived)
        return TensorCheck(
            phase, "loss", "value", np.asarray(found), np.asarray(call()), allowed, call
        )

    def buffers(self, read: Callable[[str], Array]) -> Iterator[TensorCheck]:
        for layer in self._layers:
            if isinstance(layer.operator, ops.BatchNorm):
                arguments = {name: self._tensor(name) for name in (*layer.inputs, *layer.buffers)}
                bounds = self._bounds.track(layer.operator, *arguments.values())
                for index, name in enumerate(layer.buffers):
                    call = Call(layer.operator, "track", arguments, index)
                    expected, allowed = call(), bounds[index] + self._bounds.tiny
                    allowed += self._inherited(call, expected, self._hidden_slack(layer))
                    yield TensorCheck(
                        "buffers", name, "new value", read(name), expected, allowed, call
                    )

    def backward(
        self, read: Callable[[str], Array], previous: Mapping[str, Array]
    ) -> Iterator[list[TensorCheck]]:
        """A tensor with two users has one gradient, so either of them may be at fault."""
        call = Call(ops.CrossEntropy(), "backward", {"gradient": 1.0} | self._loss_arguments(), 0)
        (allowed,) = self._bounds.backward(call.operator, *call.arguments.values())
        expected = call()
        allowed = allowed + self._inherited(call, expected, self._hidden_slack(LOGITS))
        shares = defaultdict(list, {LOGITS: [("loss", call, expected, allowed)]})
        for layer in reversed(self._layers):
            own = shares.pop(layer.name)
            expected = np.asarray(sum(share[2] for share in own))
            allowed = sum(share[3] for share in own) + self._bounds.tiny
            slack = self._hidden_slack(layer)
            if layer.name in self._taps.gradients:
                dy = self._taps.gradients[layer.name]
                yield self._rivals(dy, own, expected, allowed)
            else:
                dy, slack["gradient"] = expected, allowed
                self.derived.add(f"{layer.name}'s gradient")
            arguments = {"gradient": _wide(dy)} | self._arguments(layer)
            results = layer.operator.backward(*arguments.values())
            bounds = self._bounds.backward(layer.operator, *arguments.values())
            for index, name in enumerate(layer.arguments):
                call, expected = Call(layer.operator, "backward", arguments, index), results[index]
                allowed = bounds[index]
                if layer.name in self._open:
                    size = np.abs(arguments["gradient"]) + slack.get("gradient", 0.0)
                    choices = self._open[layer.name]
                    allowed = allowed + undecided(layer.operator, size, expected.shape, choices)
                if isinstance(layer.operator, _FUSIBLE):
                    if "gradient" in slack:
                        carried = arguments | {"gradient": slack["gradient"]}
                        allowed = allowed + replace(call, arguments=carried)()
                elif slack:
                    allowed = allowed + self._inherited(call, expected, slack)
                if self._may_use_winograd(layer):
                    # In ResNet-50 its input has no other user, so that gradient is all its own.
                    found = self._taps.gradients.get(name) if name in layer.inputs else read(name)
                    allowed = self._for_its_algorithm(layer, call, found, expected, allowed)
                if name in layer.inputs:
                    shares[name].append((layer.name, call, expected, allowed))
                    continue
                allowed += self._bounds.tiny
                near = {"parameter": self._state[name]}
                near |= {"previous": previous[name]} if name in previous else {}
                yield [
                    TensorCheck(
                        "backward", name, "gradient", read(name), expected, allowed, call, near
                    )
                ]
            if isinstance(layer.operator, ops.MaxPool) and not slack:
                yield from self._conservation(layer, arguments["gradient"])

    def _may_use_winograd(self, layer: Node) -> bool:
        shapes = layer.parameters.values()
        return any(may_use_winograd(self._device, layer.operator, shape) for shape in shapes)

    def _for_its_algorithm(
        self, layer: Node, call: Call, found: Array | None, expected: Array, direct: Array
    ) -> Any:
        """A hidden result may have come from either."""
        bounds = self._bounds
        if found is not None:
            if not shows_winograd(bounds, found, expected, direct + bounds.tiny):
                return direct
            self.winograd.add(layer.name)
        x, weight = layer.arguments
        result, *names = {
            None: ("y", x, weight),
            0: ("dx", "gradient", weight),
            1: ("dweight", "gradient", x),
        }[call.index]
        first, second = (call.arguments[name] for name in names)
        return direct + winograd_allowance(bounds, result, first, second, call.operator.padding)

    def _note_choices(self, layer: Node) -> None:
        """Keep what the backward pass needs of the inputs' slack, so that the rest can go."""
        name = layer.inputs[0]
        if isinstance(layer.operator, ops.ReLU | ops.MaxPool):
            self._open[layer.name] = open_choices(
                layer.operator, self._tensor(name), self._slack[name]
            )

    def _rivals(
        self, found: Array, shares: list[Any], total: Array, allowed: Any
    ) -> list[TensorCheck]:
        # An addition only passes a gradient on, so it is the last suspect.
        shares = sorted(shares, key=lambda share: isinstance(share[1].operator, ops.Add))
        alone = len(shares) == 1 or found.shape != total.shape
        return [
            TensorCheck(
                "backward",
                user,
                "input gradient",
                found if alone else found - (total - share),
                share,
                allowed,
                call,
            )
            for user, call, share, _ in shares
        ]

    def _conservation(self, layer: Node, dy: Array) -> Iterator[list[TensorCheck]]:
        """However a pool settles its ties, it hands on each gradient exactly once."""
        if (dx := self._taps.gradients.get(layer.inputs[0])) is not None:
            found, expected = (x.sum(axis=(2, 3), dtype=np.float64) for x in (dx, dy))
            bounds = self._bounds
            sizes = bounds.passed_on * np.abs(dy) + bounds.least_gradient
            allowed = sizes.sum(axis=(2, 3)) + bounds.tiny
            yield [
                TensorCheck(
                    "backward", layer.name, "total input gradient", found, expected, allowed
                )
            ]

    def _inherited(self, call: Call, expected: Array, slack: Mapping[str, Any]) -> float:
        """How far the result moves when derived arguments move by their own bounds."""
        if not slack:
            return 0.0
        random = np.random.RandomState(0)
        moved = {
            name: call.arguments[name] + size * random.choice([-1, 1], np.shape(size))
            for name, size in slack.items()
        }
        result = replace(call, arguments={**call.arguments, **moved})()
        return float(np.abs(result - expected).max())

    def _hidden_slack(self, of: Node | str) -> dict[str, Any]:
        names = (of,) if isinstance(of, str) else of.inputs
        return {name: self._slack[name] for name in names if name in self.derived}

    def _loss_arguments(self) -> dict[str, Array]:
        return {LOGITS: self._tensor(LOGITS), "labels": self._labels}

    def _arguments(self, layer: Node) -> dict[str, Array]:
        return {name: self._tensor(name) for name in layer.arguments}

    def _tensor(self, name: str) -> Array:
        return _wide(self._outputs[name] if name in self._outputs else self._state[name])


def _wide(x: Array) -> Array:
    return np.asarray(x, np.float64)
