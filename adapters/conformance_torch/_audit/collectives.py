"""Following a rank's collectives, without adding one or waiting for one.

A result is read just before the script first uses it, by when the script must have waited for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from conformance import Collective
from conformance_torch._audit import internals
from conformance_torch._audit.alone import array
from conformance_torch._audit.fingerprints import span_of
from conformance_torch._audit.routes import Route, Span, Spans
from conformance_torch._audit.tape import Tape
from conformance_torch._audit.tensors import dtype_of, is_dense, is_plain, raised, unseen


@dataclass(eq=False)
class _InFlight:
    tensors: list[Any]
    versions: list[int]
    arrived: Callable[[], None]

    @property
    def is_intact(self) -> bool:
        """A callback on the engine's own thread may change it, and sharding may free it."""
        is_there = all(x.untyped_storage().nbytes() for x in self.tensors)
        return is_there and self.versions == list(map(internals.version_of, self.tensors))


class Collectives:
    def __init__(self) -> None:
        self.traffic: Any = None
        """Where they are reported, if the script may have other ranks."""
        self.in_flight: list[_InFlight] = []

    def before_use(self, tensors: Sequence[Any]) -> None:
        with unseen():
            for call in list(self.in_flight):
                if any(_overlap(x, y) for x in tensors for y in call.tensors):
                    self.in_flight = [x for x in self.in_flight if x is not call]
                    if call.is_intact:
                        call.arrived()

    def wait(self, run: Callable[[], Any]) -> Any:
        """The engine may put a result in its place only now, by calls that are not the script's."""
        intact = [x for x in self.in_flight if x.is_intact]
        with unseen():
            result = run()
        for call in intact:
            call.versions = list(map(internals.version_of, call.tensors))
        return result

    def follow(self, route: Route, tapes: Sequence[Tape], run: Callable[[], Any]) -> Any:
        with unseen():
            for rank in route.peers if self.traffic else ():
                self.traffic.paired(rank)
            sent = route.sent() if route.kind else []
            reports = [self._report(route, i, x) for i, x in enumerate(sent) if self.traffic]
            shares = [[_Share(tape, route, x[route.me]) for x in sent] for tape in tapes]
        result = run()
        with unseen():
            received = route.received(result) if route.kind else []
            for report, spans in zip(reports, received, strict=False):
                self._await(spans, lambda report=report, spans=spans: report(_values(spans)))  # type: ignore[misc]
            for share, spans in (x for own in shares for x in zip(own, received, strict=True)):
                self._await(spans, share.enter(spans))
        return result

    def _report(self, route: Route, number: int, sent: Spans) -> Any:
        call = Collective(
            operator=route.name.strip("_"),
            key=f"{route.group.group_name} {internals.collectives_so_far(route.group)} {number}",
            ranks=route.ranks,
            reduction=route.reduction or "",
            dtype=next((dtype_of(x.tensor) for x in sent if x), ""),
        )
        return self.traffic.sent(call, _values(sent))

    def _await(self, spans: Spans, arrived: Callable[[], None]) -> None:
        tensors = _tensors(spans)
        self.in_flight.append(_InFlight(tensors, list(map(internals.version_of, tensors)), arrived))


class _Share:
    """A collective on a tape: this rank's own share of the result, plus the others' as a constant.

    Of a gradient, only that share is kept. A backward that is right for all ranks together then
    gives the derivative of such a forward.
    """

    def __init__(self, tape: Tape, route: Route, source: Span | None) -> None:
        self._tape, self._me, self._is_reduced = tape, route.me, bool(route.reduction)
        self._weight = {"": 1, "sum": 1, "avg": 1 / len(route.ranks)}.get(route.reduction or "", 0)
        self._read = tape.read([source.tensor]) if source else []
        self._range = slice(*source[1:]) if source else None
        self._given = [raised(source.tensor.detach()).clone()] if source else []
        tape.is_chained |= bool(self._weight) and tape.depends_on(tape.shared, self._read)
        self._is_shared = bool(self._weight) and tape.depends_on_inputs(self._read)
        self._keeps_others = not (tape.is_of_gradients and tape.depends_on_inputs(self._read))
        self._others: list[Any] = []

    def enter(self, received: Spans) -> Callable[[], None]:
        """What it returns is called once the result is there."""
        tensors, own = _tensors(received), received[0 if self._is_reduced else self._me]
        self._shapes = [x.shape for x in tensors]
        self._targets = [
            (own.start, own.stop) if own and own.tensor is x else None for x in tensors
        ]
        is_new = [not self._tape.knows(x) for x in tensors]
        written = self._tape.read([x for x, new in zip(tensors, is_new, strict=True) if not new])
        apply = partial(self._apply, is_new, tensors[0].device)
        self._tape.add(
            apply, self._read + written, tensors, rounds=bool(self._weight), writes=written
        )
        self._tape.shared += self._tape.read(tensors) if self._is_shared else []

        def arrived() -> None:
            shares = self._own_shares(self._given, tensors[0].device)
            pairs = zip(tensors, shares, strict=True) if self._keeps_others else ()
            self._others = [raised(x.detach()) - raised(share) for x, share in pairs]

        return arrived

    def _own_shares(self, given: list[Any], device: Any) -> list[Any]:
        shares = []
        for shape, target in zip(self._shapes, self._targets, strict=True):
            share = raised(torch.zeros(shape, device=device))
            if target and given and self._weight:
                padding = target[0], shape.numel() - target[1]
                part = given[0].reshape(-1)[self._range] * self._weight
                share = torch.nn.functional.pad(part, padding).view(shape)
            shares.append(share)
        return shares

    def _apply(self, is_new: list[bool], device: Any, tensors: list[Any]) -> list[Any]:
        results = self._own_shares(tensors[: len(self._read)], device)
        if self._others:
            results = [x + y.to(x.device) for x, y in zip(results, self._others, strict=True)]
        places = iter(tensors[len(self._read) :])
        return [x if new else next(places).copy_(x) for x, new in zip(results, is_new, strict=True)]


def _tensors(spans: Spans) -> list[Any]:
    return list({id(x.tensor): x.tensor for x in spans if x}.values())


def _values(spans: Spans) -> list[Any]:
    """Equal spans give one array."""
    arrays = {id(x): array(x).reshape(-1) for x in _tensors(spans)}
    parts = {id(x): arrays[id(x.tensor)][x.start : x.stop] for x in spans if x}
    return [parts.get(id(x)) for x in spans]


def _overlap(a: Any, b: Any) -> bool:
    if not (is_plain(a) and is_dense(a)) or a.untyped_storage() is not b.untyped_storage():
        return False
    (start, end), (other_start, other_end) = span_of(a), span_of(b)
    return start < other_end and other_start < end
