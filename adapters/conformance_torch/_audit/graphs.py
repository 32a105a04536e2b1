"""Graphs that torch.compile made: the real ones run, and are held to their eager meaning."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from conformance import Observed
from conformance_torch._audit import internals
from conformance_torch._audit.alone import array, flat, native
from conformance_torch._audit.calls import Calls, kind_of
from conformance_torch._audit.draws import InductorDraws, seeds
from conformance_torch._audit.flex import flexible
from conformance_torch._audit.gradients import ORIGIN, edges_of
from conformance_torch._audit.late_hooks import used_within
from conformance_torch._audit.operators import Slot
from conformance_torch._audit.reruns import Reruns
from conformance_torch._audit.resident import Held, held
from conformance_torch._audit.runners import Runner
from conformance_torch._audit.source import check_source
from conformance_torch._audit.tape import Tape
from conformance_torch._audit.tensors import (
    as_given,
    autocast_now,
    coarsest_around,
    dtype_of,
    is_plain,
    layout_of,
    random_state,
    same_draws,
    set_random_state,
    unseen,
)

OPERATOR = "torch.compile"
_FLEXIBLE = "flex_attention"
_DIFFERENTIATES = re.compile("grad(?!_enabled)|backward")


class _Eager(torch.fx.Interpreter):
    draws: InductorDraws | None = None

    def run_node(self, node: Any) -> Any:
        if self.draws:
            self.draws.in_dropout = "bernoulli" not in str(node.target)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", "") == _FLEXIBLE:
            return flexible(*args, **kwargs)
        if getattr(target, "__name__", "") != "tag_activation_checkpoint":
            return super().call_function(target, args, kwargs)
        inner = _Eager(args[0])
        inner.draws = self.draws
        return inner.run(*args[1:])


class Graph:
    """Made before the back end gets Dynamo's graph, which it may change."""

    def __init__(self, calls: Calls, module: Any, backend: Any) -> None:
        self._calls, self._backend = (
            calls,
            getattr(backend, "compiler_name", None) or getattr(backend, "__name__", "custom"),
        )
        self._module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        self._whole = not getattr(
            getattr(module, "compile_subgraph_reason", None), "graph_break", True
        )
        nodes = [x for own in module.modules() if hasattr(own, "graph") for x in own.graph.nodes]
        targets = {getattr(x.target, "__name__", str(x.target)) for x in nodes}
        self._whole = self._whole and _FLEXIBLE not in targets
        self._communicates = any("c10d" in str(x.target) for x in nodes)
        self._has_own_backward = any(_has_own_backward(x.target) for x in nodes)
        self._keeps_saved = self._has_own_backward or any(map(_DIFFERENTIATES.search, targets))
        self._differentiates = "_grad_increment_nesting" in targets
        """It has a backward pass of `torch.func`'s inside."""
        self._names = [_name(x) for x in module.graph.find_nodes(op="placeholder")]

    def __call__(self, compiled: Callable[..., Any], *args: Any) -> Any:
        calls, tensors = self._calls, list({id(x): x for x in flat(args)}.values())
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        calls.link()
        if not calls.here.hidden:
            with unseen():
                calls.auditor.begin_step(tracked or self._differentiates)
        judged = calls.auditor.active and not calls.here.hidden and bool(tensors)
        if judged and (self._communicates or any(map(internals.is_sharded, tensors))):
            calls.auditor.unrepeatable("", OPERATOR)
            with self._out_of_sight(tensors):
                result = compiled(*args)
            for node in (x.grad_fn for x in flat(result) if x.grad_fn):
                node.metadata[ORIGIN] = OPERATOR, None
            return result
        if judged and (why := _obstacle(calls, tensors)):
            calls.auditor.unjudged("", OPERATOR, why)
            judged = False
        if not judged:
            with self._out_of_sight(tensors):
                return compiled(*args)
        device = next((x.device for x in tensors if x.device.type != "cpu"), "cpu")
        numbers = {id(x): Slot(i) for i, x in enumerate(tensors)}
        template, edges = (
            [numbers.get(id(x), x) for x in args],
            edges_of(tensors) if tracked else {},
        )
        calls.notice(tensors, "an input of a compiled graph")
        with unseen():
            inputs, before = [held(x, copy=True) for x in tensors], random_state(device)
        if self._whole:
            check_source(calls, lambda: _Eager(self._module).run(*args), tensors, device)
        since, saved = internals.next_node_number(), list[Any]()
        with self._out_of_sight(tensors), _noting_saved(saved):
            outputs = flat(result := compiled(*args))
        calls.auditor.count(f"calls of graphs compiled by {self._backend}")
        shadows: list[Callable[[], None]] = []
        try:
            with calls.aside():
                states = device, before, random_state(device)
                twins = partial(_twins, tensors, inputs)
                tape = self._tape(template, twins, states, saved, shadows)
                addresses = set(map(_address, tensors))
                tape.anchor([x for x in saved if _address(x) not in addresses])
                pairs = enumerate(zip(tensors, inputs, strict=True))
                written = [i for i, (x, old) in pairs if tape.is_written(i) or _differ(x, old)]
                if any(
                    list(map(_address, tensors)).count(_address(tensors[i])) > 1 for i in written
                ):
                    raise NotImplementedError(
                        "it writes to an input that shares memory with another"
                    )
                written = [i for i in written if all(tensors[i] is not x for x in outputs)]
                tape.outputs += written
                outputs += [tensors[i] for i in written]
                found = [held(x) for x in outputs]
                calls.writes.record([*outputs, *tensors], tracked)
        except Exception as error:
            for phase in ("", "backward")[: 1 + tracked]:
                calls.auditor.unjudged(
                    phase, OPERATOR, f"has no eager twin: {error}".splitlines()[0]
                )
            return result
        layouts = [layout_of(x) for x in tensors]
        runner = Runner(tape.replay, layouts)
        leaves = {i: x for i, x in enumerate(tensors) if i in edges and x.is_leaf}
        observed = Observed(
            operator=OPERATOR,
            kind="graph",
            inputs=inputs,
            names=[self._names[template.index(Slot(i))] for i in range(len(tensors))],
            dtype=coarsest_around(
                {*tape.dtypes, *map(dtype_of, (*outputs, *(tensors[i] for i in edges)))}
            ),
            run=runner.on_device,
            run_nearby=runner.nearby,
            leaves=leaves
            | {-1 - i: x for i, x in enumerate(outputs) if i >= len(outputs) - len(written)},
        )
        call = {
            "function": "",
            "named": {},
            "arguments": template,
            "inputs": layouts,
            "written": written,
        }
        call |= autocast_now(torch.device(device).type) | (
            {"differentiable": list(edges)} if edges else {}
        )
        observed.alone = reruns = Reruns(observed, compiled, call, before, self._code)
        reruns.remember(tensors)
        with unseen():
            calls.auditor.forward(observed, found)
        if self._differentiates:
            # The same outputs vouch for its backward pass.
            with calls.auditor.transform_pass(is_part=tracked):
                calls.auditor.forward(observed, found)
        with unseen():
            for report in shadows:
                report()
        if edges:
            calls.late_hooks.add([outputs[i] for i in tape.reused])
            calls.follow(reruns, edges, outputs, since)
        return result

    @contextmanager
    def _out_of_sight(self, inputs: list[Any]) -> Iterator[None]:
        with unseen():
            self._calls.writes.forget(inputs)
        self._calls.hide()
        try:
            with internals.without_modes() if internals.count_modes() == 1 else np.errstate():
                yield
        finally:
            self._calls.show()

    def _tape(
        self,
        template: list[Any],
        twins: Callable[[], list[Any]],
        states: Any,
        saved: list[Any],
        shadows: list[Any],
    ) -> Tape:
        """The generator's state after the real call tells whose random numbers it used."""
        device, before, after = states
        shapes: list[tuple[str, int]] = []
        with same_draws(device):
            set_random_state(device, before)
            tape = self._recorded(template, twins(), None, shapes, shadows)
            as_eager = torch.equal(random_state(device), after)
            inductor = (
                self._backend == "inductor" and not internals.compiler_settings()[1].fallback_random
            )
            if as_eager and not (shapes and inductor):
                return tape
            set_random_state(device, before)
            draws = InductorDraws(shapes, device, saved)
            set_random_state(device, before)
            seeds(len(shapes), device)
            if not torch.equal(random_state(device), after):
                raise NotImplementedError("its random numbers cannot be repeated")
            shadows.clear()
            return self._recorded(template, twins(), draws, [], shadows)

    def _recorded(
        self,
        template: list[Any],
        twins: list[Any],
        draws: Any,
        shapes: list[Any],
        shadows: list[Any],
    ) -> Tape:
        calls, tape, eager = self._calls, Tape(honours_detach=True), _Eager(self._module)
        here = calls.here

        def draw(call: Any, *args: Any, **kwargs: Any) -> Any:
            result = draws(call, *args, **kwargs) if draws else call.function(*args, **kwargs)
            shapes.append((call.name, flat(result)[0].numel()))
            return result

        eager.draws, before = draws, (here.tapes, here.postponed, calls.whole_pass)
        tape.start(twins)
        here.tapes, here.substitute, here.postponed = [tape], draw, shadows
        try:
            with calls, nullcontext() if self._keeps_saved else _saving_nothing():
                outputs = flat(
                    eager.run(*(twins[x.number] if isinstance(x, Slot) else x for x in template))
                )
            calls.link()
            tape.end(outputs)
            tape.reused = used_within(outputs)
            if self._has_own_backward and (ends := [x for x in outputs if x.requires_grad]):
                here.tapes, calls.whole_pass = [], True
                with same_draws(ends[0].device):
                    torch.autograd.backward(ends, [torch.randn_like(x) for x in ends])
        finally:
            (here.tapes, here.postponed, calls.whole_pass), here.substitute = before, None
        return tape

    def _code(self) -> str | None:
        """Dynamo's graph as a function, with the compiler's settings that are not the defaults."""
        known = self._backend in internals.dynamo.list_backends(exclude_tags=())
        if not known or any(x.op in ("get_attr", "call_module") for x in self._module.graph.nodes):
            return None
        body = self._module.code.strip().replace("def forward(self, ", "def graph(")
        owners = internals.compiler_settings()
        settings = [
            line
            for x in owners
            for line in x.codegen_config().splitlines()
            if line.startswith("torch.")
        ]
        head = ["import math, operator", "from math import inf, nan", "from torch import device"]
        head += ["import torch._functorch.config", "import torch._inductor.config", *settings]
        last = f"FUNCTION = torch.compile(graph, backend={self._backend!r})"
        return "\n".join([*head, "", "", body, "", "", last])


def _obstacle(calls: Calls, tensors: Sequence[Any]) -> str:
    if calls.auditor.is_aside:
        return "runs on another thread than the backward pass"
    if not all(is_plain(x) and not x.is_nested for x in tensors):
        return "takes a subclass of Tensor, or a nested one"
    return ""


def _name(placeholder: Any) -> str:
    """`L['self']._modules['fc']._parameters['bias']` is `fc.bias`."""
    origin = getattr(placeholder.meta.get("grapharg"), "source", None)
    source = getattr(origin, "name", placeholder.name)
    path = re.sub(r"(^[LG]|\._[a-z]+)\['(\w+)'\]", r".\2", source() if callable(source) else source)
    return re.sub(r"^\.((self|fn)\.)?", "", path)


def _has_own_backward(target: Any) -> bool:
    """Eager mode itself may get its gradient wrong."""
    operator = getattr(target, "default", target)
    is_custom = isinstance(operator, internals.Operator) and kind_of(operator) == "custom"
    return is_custom or "ctc" in str(target) or "autograd_function" in str(target)


def _saving_nothing() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)


def _twins(tensors: list[Any], inputs: list[Any]) -> list[Any]:
    """None is a leaf, so that the graph may write to it."""
    twins = []
    for x, values in zip(tensors, inputs, strict=True):
        layout = layout_of(x)
        own = values.tensor.detach() if isinstance(values, Held) else native(values, layout, False)
        own.requires_grad_(x.requires_grad and torch.is_grad_enabled())
        twins.append(as_given(own, layout, strided=not x.is_contiguous()))
    return twins


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr()) or -id(tensor)


def _differ(tensor: Any, before: Any) -> bool:
    if isinstance(before, Held):
        now, old = tensor.detach(), before.tensor
        return not (torch.equal(now, old) or ((now == old) | (now != now) & (old != old)).all())
    return not np.array_equal(array(tensor), before, equal_nan=before.dtype.kind == "f")


@contextmanager
def _noting_saved(saved: list[Any]) -> Iterator[None]:
    context = torch.autograd.function.FunctionCtx
    original = context.save_for_backward

    def save(self: Any, *tensors: Any) -> None:
        saved.extend(flat(tensors))
        original(self, *tensors)

    with patch.object(context, "save_for_backward", save):
        yield


def compile_graph(
    calls: Calls, original: Any, output: Any, module: Any, inputs: Sequence[Any]
) -> Any:
    graph = Graph(calls, module, output.compiler_fn)
    compiled = original(output, module, inputs)

    def call(*args: Any) -> Any:
        return calls.auditor.shielded(graph, compiled, *args)

    return call
