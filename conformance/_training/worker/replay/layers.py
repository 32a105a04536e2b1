"""Replaying the network: outputs, the loss, buffers and gradients, one layer at a time.

Each layer is fed what the *reference's* graph says it should be fed, so wrong wiring shows too.
A tensor that the target hides is derived, and its uncertainty joins the next layer's bound.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from conformance._core.arrays import wide
from conformance._core.contract import AnyBatch, Array, Taps
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.explain import SHARE_OF
from conformance._spec.models.network import Network, Node, may_use_winograd
from conformance._spec.precision import Precision
from conformance._spec.products import SumOfProducts
from conformance._spec.winograd import shows_winograd
from conformance._training.worker.replay.checksums import Checksums

_RECENT = 24


class NetworkReplay:
    """`forward` comes first. Each method yields checks, or rival checks about one tensor."""

    def __init__(
        self,
        network: Network,
        precision: Precision,
        state: Mapping[str, Array],
        batch: AnyBatch,
        taps: Taps,
        device: str = "cpu",
    ) -> None:
        self._layers, self._loss, model = network.nodes, network.loss, network.model
        self._precision, self._state, self._taps, self._device = precision, state, taps, device
        self._last, self._labels, inputs = model.output, batch.labels, model.inputs_of(batch)
        self._outputs = inputs | taps.outputs
        self._slack: dict[str, Any] = {k: np.zeros_like(x) for k, x in inputs.items()}
        self._open: dict[str, Array] = {}
        self._users: dict[str, list[Node]] = defaultdict(list)
        for layer in self._layers:
            for name in layer.arguments:
                self._users[name].append(layer)
        self.derived: set[str] = set()
        self.winograd: set[str] = set()
        """The convolutions that had a result held to that algorithm's bound."""

    def forward(self, phase: str) -> Iterator[TensorCheck]:
        recent: dict[str, Array] = {}
        for layer in self._layers:
            check = self._output_by_checksums(phase, layer) or self._output(phase, layer, recent)
            for name in layer.inputs:
                if self._users[name][-1] is layer and name not in self.derived:
                    self._slack.pop(name, None)
            if check:
                yield check
            recent = dict([*recent.items(), (layer.name, self._outputs[layer.name])][-_RECENT:])

    def _output(self, phase: str, layer: Node, recent: dict[str, Array]) -> TensorCheck | None:
        """None for an output that the target hides, which is derived."""
        call = Call(layer.operator, "forward", self._arguments(layer))
        expected = call()
        allowed = call.bound(self._precision) + self._precision.tiny
        if layer.operator.monotone:
            allowed = allowed + layer.operator.forward(*map(self._slack.__getitem__, layer.inputs))
        elif slack := self._hidden_slack(layer):
            allowed = allowed + self._inherited(call, expected, slack)
        if may_use_winograd(layer, self._device):
            tapped = self._outputs.get(layer.name)
            allowed = self._for_its_algorithm(layer, call, tapped, expected, allowed)
        self._slack[layer.name] = np.asarray(allowed, np.float32)
        if layer.operator.monotone:
            first = layer.inputs[0]
            choices = layer.operator.open_choices(call.arguments[first], self._slack[first])
            self._open |= {} if choices is None else {layer.name: choices}
        if layer.name not in self._outputs:
            self._outputs[layer.name] = expected
            self.derived.add(layer.name)
            return None
        near = recent | {name: self._state[name] for name in layer.buffers}
        given = self._outputs[layer.name], expected, allowed, call, near
        return TensorCheck(phase, layer.name, "output", *given, is_whole_call=self._is_seen(layer))

    def _output_by_checksums(self, phase: str, layer: Node) -> TensorCheck | None:
        """Not if the next layer needs its tolerance."""
        found, sums = self._outputs.get(layer.name), self._checksums(layer)
        if found is None or not sums or any(x.operator.monotone for x in self._users[layer.name]):
            return None
        return sums.passing("y", found, (phase, layer.name, "output"))

    def _checksums(self, layer: Node, **more: Array) -> Checksums | None:
        is_product = isinstance(layer.operator, SumOfProducts)
        if not is_product or self._precision.name != "float32" or not self._is_seen(layer):
            return None
        own = (self._outputs.get(x, self._state.get(x)) for x in layer.arguments)
        tensors: dict[str, Any] = dict(zip(layer.operator.arguments, own, strict=False))
        sums = Checksums(layer.operator, self._precision, tensors | more)
        return sums if sums.apply else None

    def loss(self, phase: str, found: float) -> TensorCheck:
        call = Call(self._loss, "forward", self._loss_arguments())
        allowed = call.bound(self._precision)
        if self._last in self.derived:
            allowed += 2 * self._slack[self._last].max()
        return TensorCheck(
            phase, "loss", "value", np.asarray(found), np.asarray(call()), allowed, call
        )

    def buffers(self, read: Callable[[str], Array]) -> Iterator[TensorCheck]:
        for layer in self._layers:
            if layer.buffers:
                arguments = {name: self._tensor(name) for name in (*layer.inputs, *layer.buffers)}
                bounds = layer.operator.track_bound(self._precision, *arguments.values())
                for index, name in enumerate(layer.buffers):
                    call = Call(layer.operator, "track", arguments, index)
                    expected, allowed = call(), bounds[index] + self._precision.tiny
                    allowed += self._inherited(call, expected, self._hidden_slack(layer))
                    yield TensorCheck(
                        "buffers", name, "new value", read(name), expected, allowed, call
                    )

    def backward(
        self, read: Callable[[str], Array], previous: Mapping[str, Array]
    ) -> Iterator[list[TensorCheck]]:
        """A tensor with two users has one gradient, so either of them may be at fault."""
        call = Call(self._loss, "backward", {"gradient": 1.0} | self._loss_arguments(), 0)
        expected, allowed = call(), call.bound(self._precision)
        allowed = allowed + self._inherited(call, expected, self._hidden_slack(self._last))
        shares = defaultdict(list, {self._last: [("loss", call, expected, allowed)]})
        open_choices: dict[str, Any] = {}
        passed: dict[str, TensorCheck] = {}
        for layer in reversed(self._layers):
            own, slack = shares.pop(layer.name, []), self._hidden_slack(layer)
            if layer.name in passed:
                dy = self._taps.gradients[layer.name]
                yield [passed.pop(layer.name)]
            elif layer.name in self._taps.gradients:
                dy = self._taps.gradients[layer.name]
                yield self._rivals(dy, own, *self._total(own), open_choices.pop(layer.name, None))
            else:
                dy, slack["gradient"] = self._total(own)
                self.derived.add(f"{layer.name}'s gradient")
            if not slack and (checks := self._gradients_by_checksums(layer, dy, read, shares)):
                yield from ([checks.pop(name)] for name in layer.parameters)
                passed |= checks
                continue
            arguments = {"gradient": wide(dy)} | self._arguments(layer)
            results = layer.operator.backward(*arguments.values())
            bounds = layer.operator.backward_bound(self._precision, *arguments.values())
            for index, name in enumerate(layer.arguments):
                call, expected = Call(layer.operator, "backward", arguments, index), results[index]
                if expected is None:
                    continue
                allowed = bounds[index]
                if layer.name in self._open:
                    size = np.abs(arguments["gradient"]) + slack.get("gradient", 0.0)
                    choices = self._open[layer.name]
                    undecided = layer.operator.undecided(size, expected.shape, choices)
                    open_choices[name] = open_choices.get(name, False) | (undecided > 0)
                    allowed = allowed + undecided
                if layer.operator.monotone:
                    if "gradient" in slack:
                        allowed = allowed + call.given({"gradient": slack["gradient"]})()
                elif slack:
                    allowed = allowed + self._inherited(call, expected, slack)
                if index < 2 and may_use_winograd(layer, self._device):
                    # This takes the gradient of its input to be all its own.
                    found = self._taps.gradients.get(name) if name in layer.inputs else read(name)
                    allowed = self._for_its_algorithm(layer, call, found, expected, allowed)
                shares[name].append((layer.name, call, expected, allowed))
                if name in layer.owned:
                    is_seen = not slack and self._is_seen(layer)
                    yield self._of_parameter(name, read(name), shares.pop(name), previous, is_seen)
            if layer.operator.conserves and not slack:
                yield from self._conservation(layer, arguments["gradient"])

    def _total(self, shares: list[Any]) -> tuple[Any, Any]:
        """A tensor's gradient and its tolerance, from those of its users."""
        (_, _, expected, allowed), *others = shares
        for share in others:
            expected, allowed = expected + share[2], allowed + share[3]
        return np.asarray(expected), allowed + self._precision.tiny

    def _gradients_by_checksums(
        self, layer: Node, dy: Array, read: Callable[[str], Array], shares: Mapping[str, list[Any]]
    ) -> dict[str, TensorCheck]:
        """By argument, if all are right. The input's other users must have had their turn."""
        if not (sums := self._checksums(layer, dy=dy)):
            return {}
        source, weight, *bias = layer.arguments
        if self._users[source][0] is not layer or self._users[weight] != [layer]:
            return {}
        if dy.shape != self._outputs[layer.name].shape:
            return {}
        checks = {weight: sums.passing("dweight", read(weight), ("backward", weight, "gradient"))}
        if not checks[weight]:
            return {}
        checks |= {x: sums.of_bias(read(x), ("backward", x, "gradient")) for x in bias}
        if any(x.name == source for x in self._layers):
            found, others = self._taps.gradients.get(source), shares.get(source, [])
            if found is None or any(x[2].shape != found.shape for x in others):
                return {}
            total, allowed = self._total(others) if others else (None, None)
            own = found if total is None else found - total
            checks[source] = sums.passing(
                "dx", own, ("backward", layer.name, "input gradient"), allowed
            )
        return {k: x for k, x in checks.items() if x} if all(checks.values()) else {}

    def _for_its_algorithm(
        self, layer: Node, call: Call, found: Array | None, expected: Array, direct: Array
    ) -> Any:
        """A hidden result may have come from either."""
        if found is not None:
            if not shows_winograd(self._precision, found, expected, direct + self._precision.tiny):
                return direct
            self.winograd.add(layer.name)
        names = ("dy",) * (call.method == "backward") + layer.operator.arguments
        tensors = dict(zip(names, call.arguments.values(), strict=False))
        result = {None: "y", 0: "dx", 1: "dweight"}[call.index]
        return direct + layer.operator.winograd_bound(self._precision, result, tensors)

    def _of_parameter(
        self,
        name: str,
        found: Array,
        shares: list[Any],
        previous: Mapping[str, Array],
        is_seen: bool,
    ) -> list[TensorCheck]:
        *tied, (_, call, expected, allowed) = shares
        near = {"parameter": self._state[name]}
        near |= {"previous": previous[name]} if name in previous else {}
        if tied:
            near |= {f"{SHARE_OF}{user}": share for user, _, share, _ in shares}
            expected, allowed = (sum(share[i] for share in shares) for i in (2, 3))
        given = found, expected, allowed + self._precision.tiny, None if tied else call, near
        return [TensorCheck("backward", name, "gradient", *given, is_whole_call=is_seen)]

    def _rivals(
        self, found: Array, shares: list[Any], total: Array, allowed: Any, open_choices: Any
    ) -> list[TensorCheck]:
        shares = sorted(shares, key=lambda share: share[1].operator.passes_on)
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
                terms=0.0 if alone else math.sqrt(np.vdot(total, total) / total.size),
                open_choices=open_choices,
            )
            for user, call, share, _ in shares
        ]

    def _conservation(self, layer: Node, dy: Array) -> Iterator[list[TensorCheck]]:
        """However a pool settles its ties, it hands on each gradient exactly once."""
        if (dx := self._taps.gradients.get(layer.inputs[0])) is not None:
            found, expected = (x.sum(axis=(2, 3), dtype=np.float64) for x in (dx, dy))
            sizes = self._precision.passed_on * np.abs(dy) + self._precision.least_gradient
            allowed = sizes.sum(axis=(2, 3)) + self._precision.tiny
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
        result = call.given(moved)()
        return float(np.abs(result - expected).max())

    def _is_seen(self, layer: Node) -> bool:
        """True if its inputs were tapped, and it computes its equation directly."""
        return self.derived.isdisjoint(layer.inputs) and layer.name not in self.winograd

    def _hidden_slack(self, of: Node | str) -> dict[str, Any]:
        names = (of,) if isinstance(of, str) else of.inputs
        return {name: self._slack[name] for name in names if name in self.derived}

    def _loss_arguments(self) -> dict[str, Array]:
        return {self._last: self._tensor(self._last), "labels": self._labels}

    def _arguments(self, layer: Node) -> dict[str, Array]:
        return {name: self._tensor(name) for name in layer.arguments}

    def _tensor(self, name: str) -> Array:
        return wide(self._outputs[name] if name in self._outputs else self._state[name])
