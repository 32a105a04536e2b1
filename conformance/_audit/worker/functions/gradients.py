"""Which gradient each call's backward gave, where hooks show only each tensor's total.

A tensor with one consumer shows that call's gradient. With several, each one's backward is repeated
alone, and what the total has beyond their sum is put down to one of them.
"""

import gc
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from conformance._audit.worker.functions.invocation import coarsest, same
from conformance._audit.worker.functions.kit import Kit
from conformance._core.audit import Auditor, Observed, Tensors
from conformance._judge.rounding import quick

_STEPS_KEPT = 2
"""One model's forward may be differentiated only after another's update."""


@dataclass(eq=False)
class Value:
    """A tensor that needs a gradient, until it is next written to."""

    tensor: Any
    node: Any
    is_leaf: bool
    maker: "tuple[Link, int] | None" = None
    unhook: Callable[[], Any] | None = None
    step: int = 0
    twins: list[Any] = field(default_factory=list)
    """Other objects that stand for the same tensor."""


@dataclass(eq=False)
class Link:
    """A call in the autograd graph. Without `observed`, its backward is not judged here."""

    observed: Observed | None
    inputs: list[Value | None]
    tensors: list[Any]
    shares: Callable[[Tensors, Sequence[int]], Tensors] | None = None
    inner: Callable[[Tensors], Tensors] | None = None
    """From its outputs' gradients to its inputs', by the calls that it is made of, each judged."""
    outputs: list[Value | None] = field(default_factory=list)
    drew: bool = False
    """It took random numbers that cannot be drawn again, so its share is partly a guess."""
    leaks: bool = False
    """It has an output that was not among its results."""
    number: int = field(default_factory=itertools.count().__next__)


@dataclass
class _Pass:
    totals: dict[Value, Any] = field(default_factory=dict)
    changed: dict[Value, Any] = field(default_factory=dict)
    """As the script's own hooks passed them on."""


class Gradients:
    def __init__(self, kit: Kit, auditor: Auditor) -> None:
        self._kit, self._auditor, self._step = kit, auditor, 0
        self._values: dict[int, Value] = {}
        self._makers: dict[int, Link] = {}
        self._passes: list[_Pass | None] = []
        self._late = any(issubclass(type(x), kit.module_type) for x in gc.get_objects())
        """Models are older than the audit, so their parameters may have hooks that it never saw."""

    def value(self, tensor: Any) -> Value | None:
        if not self._kit.is_trained(tensor):
            return None
        own, node = self._values.get(id(tensor)), self._kit.node(tensor)
        if not own or not (own.node is node or (own.is_leaf and tensor.is_leaf)):
            own = self._new(tensor, node)
            if id(node) in self._makers:
                self._makers[id(node)].leaks = True
        own.step = self._step
        return own

    def is_stray(self, tensor: Any) -> bool:
        """It comes from a call that was not seen."""
        return (
            self._kit.is_trained(tensor) and not tensor.is_leaf and id(tensor) not in self._values
        )

    def _new(self, tensor: Any, node: Any) -> Value:
        own = self._values[id(tensor)] = Value(tensor, node, tensor.is_leaf, step=self._step)
        own.unhook = self._kit.hook(tensor, self._auditor.guarded(partial(self._see, own)))
        return own

    def _see(self, value: Value | None, gradient: Any) -> None:
        if value and self._passes and (own := self._passes[-1]) and value not in own.totals:
            own.totals[value] = None if gradient is None else self._kit.read(gradient)

    def users_hook(self, tensor: Any, hook: Callable[[Any], Any], follow: bool) -> Any:
        """`hook`, with the gradient noted before and after it."""
        key, known = id(tensor), self.value(tensor) if follow and not tensor.is_leaf else None

        def noted(hook: Callable[[Any], Any], gradient: Any) -> Any:
            if not self._passes:
                return hook(gradient)
            if not (own := self._passes[-1]):
                return None
            self._see(value := known or self._values.get(key), gradient)
            result = hook(gradient)
            if value:
                own.changed[value] = self._kit.read(gradient if result is None else result)
            return result

        return lambda gradient: self._auditor.shielded(noted, hook, gradient)

    def link(self, link: Link, outputs: list[Any]) -> None:
        for index, y in enumerate(outputs):
            node = self._kit.node(y) if self._kit.is_trained(y) else None
            passed = next((x for x in link.inputs if x and x.node is node), None)
            if node is not None and passed and passed.tensor is not y:
                self._values[id(y)] = passed
                passed.twins.append(y)
            if node is None or passed or y.is_leaf or any(y is x for x in outputs[:index]):
                link.outputs.append(None)
            else:
                link.outputs.append(own := self._new(y, node))
                own.maker, self._makers[id(node)] = (link, index), link
        if seen := link.observed:
            inputs = {i: x for i, x in enumerate(link.inputs) if x}
            leaves = {
                i: x.tensor for i, x in inputs.items() if not (x.maker and x.maker[0].observed)
            }
            seen.leaves = {**leaves, **seen.leaves}

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Around a backward pass of the audit's own, which no hook is to notice."""
        self._passes.append(None)
        try:
            yield
        finally:
            self._passes.pop()

    @contextmanager
    def backward(self, roots: list[Any], whole: bool, retain: bool) -> Iterator[Callable[[], None]]:
        """Around a pass, which is `whole` if it goes to every leaf. It yields what judges it."""
        links, unknown = self._reached(roots)
        self._passes.append(own := _Pass())
        try:
            yield lambda: self._settle(own, links, unknown, whole, retain)
        finally:
            self._passes.pop()

    def _reached(self, roots: list[Any]) -> tuple[list[Link], dict[int, Any]]:
        """With the nodes that get a gradient from something other than those calls."""
        left = [self._kit.node(x) for x in roots if self._kit.is_trained(x)]
        links, seen, unknown = set[Link](), dict[int, Any](), {id(x): x for x in left}
        while left:
            if (node := left.pop()) is None or id(node) in seen:
                continue
            seen[id(node)] = node
            if link := self._makers.get(id(node)):
                links.add(link)
                left += [x.node for x in link.inputs if x and not x.is_leaf]
            elif before := self._kit.inputs_of(node):
                self._auditor.unjudged(
                    "backward", node.name(), "comes from no function that is seen"
                )
                unknown |= {id(x): x for x in before}
                left += before
        return sorted(links, key=lambda x: -x.number), unknown

    def _settle(
        self, own: _Pass, links: list[Link], unknown: dict[int, Any], whole: bool, retain: bool
    ) -> None:
        passed_on = own.totals | own.changed
        given = {x: [passed_on.get(y) if y else None for y in x.outputs] for x in links}
        given = {k: x for k, x in given.items() if any(dy is not None for dy in x)}
        users: dict[Value, list[tuple[Link, int]]] = defaultdict(list)
        for link in given:
            for i, x in enumerate(link.inputs):
                if x and (x in own.totals or (whole and self._kit.is_trained(x.tensor))):
                    users[x].append((link, i))
        found: dict[Link, dict[int, Any]] = {x: {} for x in given}
        mixed = self._partial(users, unknown)
        unclear = mixed | {x for x, y in users.items() if len(y) > 1 or self._may_be_hooked(x)}
        for link, gradients in given.items():
            if link.shares and (wanted := [i for i, x in _used(link) if x in unclear]):
                with suppress(Exception):
                    found[link] = dict(zip(wanted, link.shares(gradients, wanted), strict=True))
        for value, consumers in users.items():
            if value not in unclear:
                found[consumers[0][0]][consumers[0][1]] = own.totals.get(value)
            elif value not in mixed and all(i in found[link] for link, i in consumers):
                self._share_out(value, own.totals.get(value), consumers, found)
        for link, gradients in given.items():
            if seen := link.observed:
                seen.eager = link.inner(gradients) if link.inner else ()
                if link.leaks or any(users.get(x) and i not in found[link] for i, x in _used(link)):
                    why = "has a gradient that cannot be told from that of other calls"
                    self._auditor.unjudged("backward", seen.operator, why, seen.site)
                else:
                    self._auditor.backward(seen, gradients, found.pop(link))
        if not retain:
            self._forget(lambda x: bool(x.maker and x.maker[0] in given))

    def _partial(self, values: Iterable[Value], unknown: dict[int, Any]) -> set[Value]:
        """Those whose totals may hold shares of consumers that are not known to be theirs."""
        nodes = {x: self._kit.node(x.tensor) if x.is_leaf else x.node for x in values}
        counts = Counter(id(node) for x, node in nodes.items() if not x.maker and node is not None)
        twins = {id(node) for x, node in nodes.items() if not x.maker and id(node) in self._makers}
        twins |= {key for key, count in counts.items() if count > 1}
        return {x for x, node in nodes.items() if id(node) in unknown or id(node) in twins}

    def _may_be_hooked(self, value: Value) -> bool:
        return self._late and value.is_leaf

    def _share_out(
        self,
        value: Value,
        total: Any,
        consumers: list[tuple[Link, int]],
        found: dict[Link, dict[int, Any]],
    ) -> None:
        shares = [x for link, i in consumers if (x := found[link][i]) is not None]
        dtype = coarsest([x.observed.dtype for x, _ in consumers if x.observed])
        with np.errstate(all="ignore"):
            rest = (0.0 if total is None else total) - sum(x.astype(np.float64) for x in shares)
            allowed = quick(np.asarray(sum(map(np.abs, shares))), dtype) * len(consumers)
            if not (np.abs(rest) > allowed).any():
                return
        spoilt = [x for x in consumers if x[0].drew or self._overwritten(x[0])]
        link, i = (spoilt or consumers)[0]
        share = found[link].pop(i)
        if spoilt or not self._may_be_hooked(value):
            found[link][i] = rest + (0 if share is None else share)

    def _overwritten(self, link: Link) -> bool:
        pairs = zip(link.tensors, link.observed.inputs if link.observed else (), strict=False)
        return not all(same(self._kit.read(x), before) for x, before in pairs)

    def end_step(self, watching: bool) -> None:
        self._step += 1
        self._forget(lambda x: not watching or x.step <= self._step - _STEPS_KEPT)

    def _forget(self, is_over: Callable[[Value], bool]) -> None:
        """A hook that cannot be removed stays in use, so that a parameter never gets a second."""
        links = set(self._makers.values())
        values = {*self._values.values(), *(y for x in links for y in x.outputs if y)}
        over = {
            x
            for x in values
            if is_over(x) and (x.unhook or not isinstance(x.tensor, self._kit.parameter_type))
        }
        self._values = {k: x for k, x in self._values.items() if x not in over}
        self._makers = {k: x for k, x in self._makers.items() if {*x.outputs} - over - {None}}
        for value in over:
            if value.is_leaf and value.unhook:
                value.unhook()
            value.tensor = value.node = value.maker = value.unhook = None
            value.twins.clear()


def _used(link: Link) -> Iterator[tuple[int, Value]]:
    return ((i, x) for i, x in enumerate(link.inputs) if x)
