"""Reports a framework's outermost function calls to the audit, in both directions."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from conformance._core.audit import Auditor, Tensors
from conformance._worker.audit.functions import regions
from conformance._worker.audit.functions.gradients import Gradients, Link
from conformance._worker.audit.functions.graphs import Recording
from conformance._worker.audit.functions.invocation import DRAWS, Invocation, tensors_in
from conformance._worker.audit.functions.kit import Kit
from conformance._worker.audit.functions.meanings import observed, unrepeatable
from conformance._worker.audit.functions.patches import Around, Patches


class Follower:
    def __init__(self, kit: Kit, auditor: Auditor) -> None:
        self.kit, self.auditor, self.gradients = kit, auditor, Gradients(kit, auditor)
        self.calls, self.always = Patches(), Patches()
        """The first are in place only in audited steps."""
        self.recording: Recording | None = None
        self._depth, self._thread = 0, threading.get_ident()
        self._tabled: list[tuple[Any, str, Around]] = []
        os.register_at_fork(after_in_child=partial(setattr, self, "_thread", 0))
        for owner, name, operator in kit.functions():
            self.calls.add(owner, name, around := partial(self._call, operator))
            self._tabled += [(owner, name, around)] * (operator in kit.signatures)
        self.always.switch(True)

    def watch(self, on: bool) -> None:
        self.calls.switch(on)
        self.gradients.end_step(on)

    def close(self) -> None:
        self.watch(False)
        self.always.switch(False)

    @property
    def is_outermost(self) -> bool:
        """A call made now is the script's own, and in the thread that trains."""
        return not self._depth and threading.get_ident() == self._thread and self.kit.is_eager()

    @contextmanager
    def inside(self, change: int = 1) -> Iterator[None]:
        """Calls made here are not reported."""
        self._depth += change
        try:
            yield
        finally:
            self._depth -= change

    def is_audited(self, differentiable: bool) -> bool:
        """To be asked before each call, since that may begin a step."""
        if self.auditor.between_steps:
            with self.inside():
                self.auditor.begin_step(differentiable and self.kit.records())
            # The script may have replaced one of these, and is then held to its equation too.
            for place in () if self.auditor.between_steps else self._tabled:
                self.calls.add(*place)
        return self.auditor.active

    def _call(self, operator: str, function: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_outermost:
            return function(*args, **kwargs)
        call = Invocation(self.kit, operator, function)
        with self.inside():
            tensors = call.take(args, kwargs)
            if self.recording:
                args, kwargs = call.arguments(tensors := self.recording.stand_ins(call, tensors))
            elif not tensors or not self.is_audited(any(x[3] for x in call.forms)):
                return function(*args, **kwargs)
            inputs, values = [*map(self.kit.read, tensors)], self.values(tensors)
            result = call.perform(partial(function, *args, **kwargs), tensors, inputs)
            outputs = call.outputs(result, tensors)
            if self.recording:
                self.recording.add(call, tensors, result)
            if tensors:
                self._report(call, Link(None, values, tensors), inputs, outputs)
            return result

    def values(self, tensors: list[Any]) -> list[Any]:
        return [self.gradients.value(x) if self.kit.records() else None for x in tensors]

    def _report(self, call: Invocation, link: Link, inputs: list[Any], outputs: list[Any]) -> None:
        fresh = [y for y in outputs if call.written or all(y is not x for x in link.tensors)]
        if not fresh or DRAWS.search(call.operator):
            return
        arrays = [self.kit.read(y) for y in outputs]
        if call.dtype and (why := unrepeatable(call, inputs, arrays)):
            self.auditor.unjudged("", call.operator, why)
        elif call.dtype:
            link.observed = observed(call, inputs, arrays, link.tensors)
            link.shares = partial(call.again, inputs)
            self.auditor.forward(link.observed, arrays)
        self.gradients.link(link, outputs)

    def backward(
        self, run: Callable[[], Any], roots: Any, retain: bool, whole: bool, inner: bool, scaled: bool
    ) -> Any:
        """A backward pass, which is `whole` if it goes to every leaf, and `inner` if it only adds
        to a loss, as for a gradient penalty."""
        if not self.is_outermost or self.recording:
            return run()
        roots = tensors_in(self.kit, roots)
        losses: Tensors = [self.kit.read(x) for x in roots] if self.calls.on else []
        with self.inside(), self.auditor.backward_pass(losses, scaled, not inner):
            if not self.auditor.active:
                return run()
            with self.gradients.backward(roots, whole, retain) as judge:
                with self.inside(-1):
                    result = run()
                with self.gradients.unseen():
                    judge()
            return result

    def hook(self, register: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Around the registration of a gradient hook."""
        if self.recording:
            self.recording.refusal = "registers a gradient hook"
            return None
        tensor, hook = *args, *kwargs.values()
        follow = self.is_outermost and self.calls.on and self.auditor.active
        return register(tensor, self.gradients.users_hook(tensor, hook, follow))

    def around(self, before: Callable[[], Callable[[], None]], run: Any, opaque: bool) -> Any:
        """An update or a clipping. Unless it is `opaque`, its own calls are judged too."""
        with self.inside():
            after = before()
        with self.inside() if opaque else nullcontext():
            result = run()
        with self.inside():
            after()
        return result

    def function(self, kind: type, apply: Any, args: Any, kwargs: Any) -> Any:
        return regions.function(self, kind, apply, args, kwargs)

    def checkpoint(self, operator: str, function: Any) -> Any:
        return regions.checkpointed(self, operator, function)

    def transparent(self, run: Callable[[], Any], args: Any) -> Any:
        """A node whose backward is a pass of its own, in which its calls are judged."""
        tensors = tensors_in(self.kit, args)
        values, result = self.values(tensors), run()
        self.gradients.link(Link(None, values, tensors), tensors_in(self.kit, result))
        return result

    def graph(self, region: Any, args: Any, kwargs: Any) -> Any:
        return regions.graph(self, region, args, kwargs)
