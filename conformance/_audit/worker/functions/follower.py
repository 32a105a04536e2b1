"""Reports a framework's outermost function calls to the audit, in both directions."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from conformance._audit.worker.functions import regions
from conformance._audit.worker.functions.gradients import Gradients, Link
from conformance._audit.worker.functions.graphs import Recording
from conformance._audit.worker.functions.invocation import Invocation, tensors_in
from conformance._audit.worker.functions.kit import Kit
from conformance._audit.worker.functions.losses import loss_of
from conformance._audit.worker.functions.meanings import masked, observed, unrepeatable
from conformance._audit.worker.functions.modules import Modules
from conformance._audit.worker.functions.patches import Around, Patches, as_class_method
from conformance._core.audit import Auditor, Tensors

_OPAQUE = "runs as one compiled plan, which cannot be looked into: audit the model in eager mode"


def _argument(args: Any, kwargs: Any, place: int, name: str) -> Any:
    return args[place] if len(args) > place else kwargs.get(name)


class Follower:
    def __init__(self, kit: Kit, auditor: Auditor) -> None:
        self.kit, self.auditor, self.gradients = kit, auditor, Gradients(kit, auditor)
        self.calls, self.always = Patches(auditor.shielded), Patches(auditor.shielded)
        """The first are in place only in audited steps."""
        self.recording: Recording | None = None
        self.draws = 0
        """How many calls took random numbers that cannot be drawn again."""
        self.scaled = False
        """The script scales its loss."""
        self.recomputes = False
        """It has a custom function, a compiled region or one that is checkpointed."""
        self._bases: list[Any] = []
        self._depth, self._thread = 0, threading.get_ident()
        self._tabled: list[tuple[Any, str, Around]] = []
        os.register_at_fork(after_in_child=self._after_fork)
        for owner, name, operator in kit.functions():
            self.calls.add(owner, name, around := partial(self._call, operator))
            if operator in kit.signatures or name == "dropout":
                self._tabled.append((owner, name, around))
        self.always.switch(True)

    def _after_fork(self) -> None:
        self._thread = threading.get_ident() if self.auditor.follows_fork else 0

    def modules(self, *transposed: type) -> Modules:
        """`transposed` are the linear layers that keep their weight as [inputs, outputs]."""
        return Modules(self, transposed)

    def watch(self, on: bool) -> None:
        self.calls.switch(on)
        self.gradients.end_step(on)

    def close(self) -> None:
        self.watch(False)
        self.always.switch(False)
        for base in self._bases:
            del base.__init_subclass__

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
            if not self.auditor.between_steps:
                for place in self._tabled:
                    self.calls.add(*place)
        return self.auditor.active

    def _call(self, operator: str, function: Any, args: Any, kwargs: Any) -> Any:
        before = self.draws
        self.draws += self.kit.draws_once(operator, args, kwargs)
        if not self.is_outermost:
            if threading.get_ident() != self._thread:
                self._on_another_thread(operator)
            return function(*args, **kwargs)
        call = Invocation(self.kit, operator, function)
        with self.inside():
            tensors = call.take(args, kwargs)
            if self.recording:
                args, kwargs = call.arguments(tensors := self.recording.stand_ins(call, tensors))
            elif not tensors or not self.is_audited(any(x[3] for x in call.forms)):
                return function(*args, **kwargs)
            if not self.recording and (loss := loss_of(operator, args, kwargs)):
                self.auditor.events.loss(loss)
            inputs, values = [*map(self.kit.read, tensors)], self.values(tensors)
            result = call.perform(partial(function, *args, **kwargs), tensors, inputs)
            outputs = call.outputs(result, tensors)
            if self.recording:
                self.recording.add(call, tensors, result)
            if tensors:
                link = Link(None, values, tensors, drew=self.draws > before)
                self._report(call, link, inputs, outputs)
            return result

    def _on_another_thread(self, operator: str) -> None:
        """A layer's call counts as unjudged. Any other is taken for a data loader's."""
        self.auditor.follow_thread()
        if (
            self._thread
            and self.auditor.active
            and (site := self.auditor.site()).module is not None
        ):
            self.auditor.unjudged("forward", operator, "runs on another thread", site)

    def values(self, tensors: list[Any]) -> list[Any]:
        return [self.gradients.value(x) if self.kit.records() else None for x in tensors]

    def _report(self, call: Invocation, link: Link, inputs: list[Any], outputs: list[Any]) -> None:
        fresh = [y for y in outputs if call.written or all(y is not x for x in link.tensors)]
        if not fresh or call.traits.draws:
            return
        arrays = [self.kit.read(y) for y in outputs]
        if call.dtype and (why := unrepeatable(call, inputs, arrays, link.drew)):
            self.auditor.unjudged("", call.operator, why)
        elif call.dtype:
            link.observed = (masked if link.drew else observed)(call, inputs, arrays, link.tensors)
            link.shares = partial(call.again, inputs)
            self.auditor.forward(link.observed, arrays, lambda i, x: self.kit.write(outputs[i], x))
        self.gradients.link(link, outputs)

    def backward(self, run: Any, args: Any, kwargs: Any) -> Any:
        """Around ``backward(tensors, gradients, retain_graph, create_graph)``."""
        return self._pass(partial(run, *args, **kwargs), args, kwargs, whole=True)

    def grad(self, run: Any, args: Any, kwargs: Any) -> Any:
        """Around ``grad(outputs, inputs, gradients, retain_graph, create_graph)``."""
        return self._pass(partial(run, *args, **kwargs), args[:1] + args[2:], kwargs, whole=False)

    def _pass(self, run: Callable[[], Any], args: Any, kwargs: Any, whole: bool) -> Any:
        """It is `whole` if it goes to every leaf."""
        if not self.is_outermost:
            return run()
        if self.recording:
            raise NotImplementedError("it has a backward pass inside")
        roots = tensors_in(self.kit, args[:1] or [kwargs.get("tensors"), kwargs.get("outputs")])
        creates = bool(_argument(args, kwargs, 3, "create_graph"))
        retain = creates or bool(_argument(args, kwargs, 2, "retain_graph"))
        with self.inside():
            losses: Tensors = [self.kit.read(x) for x in roots]
        with self.inside(), self.auditor.backward_pass(losses, self.scaled, whole or not creates):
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
        tensor, hook = [*args, *kwargs.values()][:2]
        follow = self.is_outermost and self.calls.on and self.auditor.active
        return register(tensor, self.gradients.users_hook(tensor, hook, follow))

    def follow_clipping(self, module: Any) -> None:
        for name, how in (("clip_grad_norm_", "norm"), ("clip_grad_value_", "value")):
            clip = partial(self._clip, f"{module.__name__}.{name}", how)
            self.calls.add(module, name, partial(self._with_list, clip), shield=False)

    def _with_list(self, clip: Any, run: Any, args: Any, kwargs: Any) -> Any:
        """A generator of parameters could not be given to `run` again if the audit failed."""
        if not args and "parameters" not in kwargs:
            return run(**kwargs)
        given = args[0] if args else kwargs.pop("parameters")
        tensors = [given] if isinstance(given, self.kit.tensor_type) else list(given)

        def as_given(listed: list[Any], *args: Any, **kwargs: Any) -> Any:
            """Paddle clips nothing if it is given an iterator, and the audit must not mend that."""
            return run(iter(listed) if isinstance(given, Iterator) else listed, *args, **kwargs)

        return self.auditor.shielded(clip, as_given, tensors, *args[1:], **kwargs)

    def _clip(
        self, operator: str, how: str, run: Any, tensors: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self.is_outermost or _argument(args, kwargs, 1, "norm_type") not in (None, 2):
            return run(tensors, *args, **kwargs)
        limit = _argument(args, kwargs, 0, "max_norm" if how == "norm" else "clip_value")
        dtype = self.kit.form(tensors[0])[0] if tensors else "float32"
        own: Any = {how: float(limit), "dtype": dtype}
        before = partial(self.auditor.rescaling, operator, tensors, own)
        return self.around(before, partial(run, tensors, *args, **kwargs), True)

    def follow_schedules(self, base: Any) -> None:
        def step(run: Any, args: Any, kwargs: Any) -> Any:
            self.auditor.events.schedule_stepped()
            return run(*args, **kwargs)

        self.always.add(base, "step", step)

    def follow_loaders(self, fetcher: type) -> None:
        def fetch(run: Any, args: Any, kwargs: Any) -> Any:
            return self.auditor.events.fetch(
                args[0], args[0].dataset, partial(run, *args, **kwargs)
            )

        self.always.add(fetcher, "fetch", fetch)

    def follow_subclasses(self, base: Any, follow: Callable[[type], None]) -> None:
        """Those that exist, and those that the script defines."""
        left = [base]
        while left:
            follow(kind := left.pop())
            left += type.__subclasses__(kind)
        guarded = self.auditor.guarded(follow)
        base.__init_subclass__ = as_class_method(lambda kind, **_: guarded(kind))
        self._bases.append(base)

    def around(self, before: Callable[[], Callable[[], None]], run: Any, opaque: bool) -> Any:
        """An update or a clipping. Unless it is `opaque`, its own calls are judged too."""
        with self.inside():
            after = before()
        with self.inside() if opaque else nullcontext():
            result = run()
        with self.inside():
            after()
        return result

    def opaque(self, operator: str, run: Callable[[], Any], trains: bool) -> Any:
        """A compiled plan that may hold a whole step. It is only counted."""
        if self._depth:
            return run()
        if self.is_audited(trains):
            for phase in ("forward", "backward", "update")[: 3 if trains else 1]:
                self.auditor.unjudged(phase, operator, _OPAQUE)
            self.auditor.count(f"{operator} calls")
        with self.inside():
            result = run()
            if trains:
                self.auditor.end_step()
        return result

    def function(self, kind: type, apply: Any, args: Any, kwargs: Any) -> Any:
        def around(run: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
            return regions.function(self, kind, run, args, kwargs)

        self.recomputes = True
        return self.auditor.shielded(around, apply, kind, *args, **kwargs)

    def checkpoint(self, operator: str, function: Any) -> Any:
        self.recomputes = True
        return regions.checkpointed(self, operator, function)

    def transparent(self, run: Callable[[], Any], args: Any) -> Any:
        """A node whose backward is a pass of its own, in which its calls are judged."""
        return self.auditor.shielded(partial(self._transparent, args), run)

    def _transparent(self, args: Any, run: Callable[[], Any]) -> Any:
        tensors = tensors_in(self.kit, args)
        values, result = self.values(tensors), run()
        self.gradients.link(Link(None, values, tensors), tensors_in(self.kit, result))
        return result

    def graph(self, region: Any, args: Any, kwargs: Any) -> Any:
        self.recomputes = True
        return regions.graph(self, region, args, kwargs)
