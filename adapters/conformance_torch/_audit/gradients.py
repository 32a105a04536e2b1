"""The gradients that really enter and leave a call's part of the autograd graph."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import array, flat
from conformance_torch._audit.reruns import Reruns
from conformance_torch._audit.resident import Held, added, held
from conformance_torch._audit.tape import Tape
from conformance_torch._audit.tensors import (
    Noise,
    coarsest,
    is_distributed,
    is_plain,
    layout_of,
    overwrite,
    raised,
    random_state,
    unseen,
)
from conformance_torch._audit.writes import Scope

if TYPE_CHECKING:
    from conformance_torch._audit.calls import Calls

ORIGIN = "conformance"
"""In a node's metadata, the operator and the site of the call that made it."""
Edges = dict[int, tuple[Any, int]]


def edges_of(tensors: Sequence[Any]) -> Edges:
    """Where each input's gradient goes: to a node's input, or to a leaf."""
    return {i: (x.grad_fn or x, x.output_nr) for i, x in enumerate(tensors) if x.requires_grad}


def leaves_of(edges: Edges) -> dict[int, Any]:
    return {i: x if torch.is_tensor(x) else None for i, (x, _) in edges.items()}


def nodes_behind(tensors: Sequence[Any]) -> list[Any]:
    nodes = list({x.grad_fn: None for x in tensors if x.grad_fn})
    seen = set(nodes)
    for node in nodes:
        new = {x for x, _ in node.next_functions if x} - seen
        seen |= new
        nodes += new
    return nodes


class Gradients:
    """Its hooks keep it alive, so it keeps no node."""

    def __init__(
        self, calls: "Calls", reruns: Reruns, edges: Edges, outputs: Sequence[Any], since: int
    ) -> None:
        """The call made the nodes whose numbers are from `since` on."""
        self._calls, self._reruns, self._size = calls, reruns, len(outputs)
        self._postponed = calls.here.postponed
        self._taped: tuple[Tape, list[Any]] | None = None
        """Of a custom backward while it runs, with its inputs."""
        inputs = {(id(x), number): i for i, (x, number) in edges.items()}
        ends: dict[tuple[int, int], int] = {}
        # In torch 2.9, a node is the same Python object only for as long as that is held.
        makers = [x.grad_fn for x in outputs]
        for i, (x, maker) in enumerate(zip(outputs, makers, strict=True)):
            if maker is not None and (id(maker), x.output_nr) not in inputs:
                ends.setdefault((id(maker), x.output_nr), i)
        nodes = list({id(makers[i]): makers[i] for i in ends.values()}.values())
        self._wanted: set[int] = set()
        for node in nodes:
            routes = []
            for following, number in node.next_functions:
                key = id(getattr(following, "variable", following)), number
                routes.append((inputs.get(key), ends.get(key)))
                is_new = following and not hasattr(following, "variable") and key not in inputs
                if is_new and internals.number_of(following) >= since and following not in nodes:
                    nodes.append(following)
            self._wanted |= {i for i, _ in routes if i is not None}
            own = {number: i for (at, number), i in ends.items() if at == id(node)}
            node.metadata[ORIGIN] = reruns.observed.operator, reruns.observed.site
            node.register_prehook(calls.auditor.guarded(partial(self._entering, own)))
            node.register_hook(calls.auditor.guarded(partial(self._leaving, routes)))
        self._nodes = len(nodes)
        self._reset()

    def _reset(self) -> None:
        self._given: dict[int, Any] = {}
        self._found: dict[int, Any] = {}
        self._left, self._layouts = self._nodes, dict[int, Any]()
        self._calls.unfinished.pop(self, None)

    def _entering(self, outputs: dict[int, int], gradients: Sequence[Any]) -> None:
        if self._calls.is_probing:
            return
        observed = self._reruns.observed
        self._calls.unfinished[self] = None
        self._calls.notice(flat(gradients), f"{observed.operator}'s output gradient", no_data=True)
        with self._calls.aside():
            for number, i in outputs.items():
                if (dy := gradients[number]) is not None and observed.inputs:
                    self._layouts[i] = layout_of(dy)
                    _add(self._given, i, held(dy, copy=observed.kind != "operator"))
            self._random = self._random_state()
            # A backward of the user's own may use their memory for its results.
            if observed.kind != "operator":
                self._calls.writes.preserve(flat(gradients))
        if observed.kind == "function":
            self._calls.here.scopes.append(Scope(is_forward=False))
            self._start_tape(gradients)
        else:
            self._calls.hide()

    def _start_tape(self, gradients: Sequence[Any]) -> None:
        """In case the backward communicates."""
        given = list({id(x): x for x in flat(gradients)}.values())
        if is_distributed() and all(map(is_plain, given)):
            with self._calls.aside():
                self._taped = Tape(False, is_of_gradients=True), [raised(x).clone() for x in given]
                self._taped[0].start(given)
            self._calls.here.tapes = [*self._calls.here.tapes, self._taped[0]]

    def _own_shares(self, gradients: Sequence[Any]) -> Sequence[Any]:
        """What a custom backward gives from this rank's output gradients alone."""
        calls, observed, taped, self._taped = self._calls, self._reruns.observed, self._taped, None
        scope = calls.here.scopes.pop()
        calls.here.tapes = [x for x in calls.here.tapes if not taped or x is not taped[0]]
        if scope.uses_tf32:
            observed.dtype = coarsest([observed.dtype, "tf32"])
        self._reruns.communicates |= scope.communicates
        if not scope.communicates or not observed.inputs:
            return gradients
        is_shown = not scope.is_opaque and all(map(is_plain, flat(gradients)))
        if not taped or taped[0].is_chained or not is_shown:
            calls.auditor.unrepeatable("backward", observed.operator, observed.site)
            observed.release()
            return gradients
        with calls.aside(), torch.no_grad():
            taped[0].end(flat(gradients))
            shares = iter(taped[0].replay(taped[1], Noise(0, 0), False))
            return [None if x is None else next(shares).to(x.device, x.dtype) for x in gradients]

    def _random_state(self) -> Any:
        layouts = self._layouts.values() if self._reruns.observed.kind != "operator" else ()
        return [array(random_state(x)).tobytes() for x in {x["device"] for x in layouts}]

    def _leaving(self, routes: list[tuple[Any, Any]], gradients: Sequence[Any], _: Any) -> None:
        if self._calls.is_probing:
            return
        real = flat(gradients)
        if self._reruns.observed.kind == "function":
            gradients = self._own_shares(gradients)
        else:
            self._calls.show()
        self._left -= 1
        with self._calls.aside():
            self._calls.writes.record(real)
            self._reruns.redraws |= self._random != self._random_state()
            for (target, output), gradient in zip(routes, gradients, strict=False):
                if gradient is not None and target is not None:
                    _add(self._found, target, held(gradient, copy=self._nodes > 1))
                # An output that feeds another gets this share from within the call.
                elif gradient is not None and output is not None:
                    self._given[output] = added(self._given.get(output), held(gradient), -1)
        if not self._left:
            targets = [target for target, _ in routes]
            wanted = [x for x in targets if x is not None]
            is_direct = self._nodes == 1 and len(set(wanted)) == len(wanted)
            direct = dict(zip(targets, gradients, strict=False)) if is_direct else None
            self.finish(internals.keeps_graph(), direct)

    def finish(self, keep: bool = True, tensors: dict[Any, Any] | None = None) -> None:
        """`tensors` are the inputs' gradients, if autograd has yet to pass them on."""
        observed, found, given = self._reruns.observed, self._found, self._given
        # A pass for some inputs alone leaves out the others, which is no fault.
        if self._calls.whole_pass:
            found = dict.fromkeys(sorted(self._wanted)) | found
        self._reruns.gradients = [self._layouts.get(i) for i in range(self._size)]
        self._reset()
        if given and observed.inputs:
            outputs = [given.get(i) for i in range(self._size)]
            report = partial(self._calls.auditor.backward, observed, outputs, found)
            if self._postponed is not None:
                self._postponed.append(report)
                return
            shared = [x.tensor for x in observed.inputs if isinstance(x, Held) and x.is_shared]
            self._calls.notice(
                shared, f"an input of {observed.operator}, before its backward", no_data=True
            )
            with unseen():
                report(partial(overwrite, tensors) if tensors else None)
        elif not given and any(x is not None for x in found.values()) and observed.inputs:
            why = "has an output gradient that could not be seen"
            self._calls.auditor.unjudged("backward", observed.operator, why, observed.site)
        if not keep and self._postponed is None:
            observed.release()


def _add(totals: dict[int, Any], key: int, values: Any) -> None:
    totals[key] = added(totals[key], values) if key in totals else values
