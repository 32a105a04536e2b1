"""Whether Dynamo's graph means what the function that it traced means in eager mode."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from conformance_torch._audit import internals
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.journal import Journal
from conformance_torch._audit.tensors import same_draws

_CAUSE = "the graph that Dynamo traced has another {} than the same code in eager mode"


def check_source(
    calls: Calls, graph: Callable[[], Any], tensors: Sequence[Any], device: Any
) -> None:
    """Only for a function that is one whole graph: it then does nothing that cannot be undone."""
    if not (called := _compiled_call()) or torch.distributed.is_initialized():
        return
    function, args, kwargs = called
    sources = [x for x in tensors if x.requires_grad and torch.is_grad_enabled()]
    hooked = any(internals.hooks_of(x) or x.retains_grad for x in sources)
    phase = ""
    with _or_unjudged(calls), calls.aside():
        sides = []
        for run in (graph, lambda: function(*args, **kwargs)):
            with calls.auditor.unchanged(called), same_draws(device), Journal():
                states = _python_draws()
                with torch.compiler.set_stance("force_eager"):
                    own = [
                        x
                        for x in internals.tree_leaves(run())
                        if torch.is_tensor(x) and x.is_floating_point()
                    ]
                if states != _python_draws():
                    return
                sides.append(
                    [(x, x.detach().clone()) for x in own if all(x is not y for y in tensors)]
                )
        phase = _differing(sides[0], sides[1], [] if hooked else sources)
        calls.auditor.count("of them, also held to their source")
    if phase:
        what = "output" if phase == "forward" else "gradient"
        calls.auditor.report(phase, "torch.compile", _CAUSE.format(what))


@contextmanager
def _or_unjudged(calls: Calls) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        why = f"could not be compared with its source: {error}".splitlines()[0]
        calls.auditor.unjudged("forward", "torch.compile", why)


def _differing(traced: list[Any], eager: list[Any], sources: list[Any]) -> str:
    short = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    short = short or any(x.element_size() < 4 for x in (*sources, *(x for x, _ in eager)))
    limit, pairs = 0.05 if short else 2e-4, []
    for output, value in eager:
        alike = [(_gap(own, value), x) for x, own in traced if own.shape == value.shape]
        gap, nearest = min(alike, key=lambda x: x[0], default=(0.0, None))
        if gap > limit:
            return "forward"
        pairs += [(nearest, output)] if nearest is not None and output.requires_grad else []
    if not pairs or not sources:
        return ""
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(x.shape, generator=generator).to(x) for x, _ in pairs]
    gradients = []
    for side in (0, 1):
        ends = [(x[side], dy) for x, dy in zip(pairs, given, strict=True) if x[side].requires_grad]
        if not ends:
            return "backward"
        found = torch.autograd.grad(
            [x for x, _ in ends], sources, [x for _, x in ends], materialize_grads=True
        )
        gradients.append(torch.cat([x.flatten().double().cpu() for x in found]))
    return "backward" if _gap(*gradients) > 10 * limit else ""


def _gap(found: Any, expected: Any) -> float:
    a, b = (x.double().nan_to_num(0, 0, 0) for x in (found, expected))
    return float((a - b).norm() / (b.norm() + 1e-300))


def _compiled_call() -> tuple[Any, Any, Any] | None:
    """The function that torch.compile wraps and its arguments, if the graph is the first of it."""
    frame, own = inspect.currentframe(), 0
    while frame and frame.f_code.co_name != "compile_wrapper":
        package = frame.f_globals.get("__name__", "")
        inner = package.startswith(("conformance", "torch._dynamo", "torch.nn.modules.module"))
        if frame.f_code.co_name.startswith("torch_dynamo_resume") or (own := own + (not inner)) > 1:
            return None
        frame = frame.f_back
    found = frame.f_locals if frame else {}
    return (found["fn"], found["args"], found["kwargs"]) if "fn" in found else None


def _python_draws() -> tuple[Any, ...]:
    """Where Python's and NumPy's generators stand."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]
