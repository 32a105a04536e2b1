"""Whether Dynamo's graph means what the function that it traced means in eager mode."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from conformance_torch._audit import internals
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.journal import Journal
from conformance_torch._audit.tensors import same_draws

_Side = Callable[[], list[Any] | None]
"""It runs, and gives each output with a copy."""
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
    sources = [] if hooked else sources
    phase: str | None = ""

    def outputs_of(run: Callable[[], Any]) -> list[Any] | None:
        """None if it draws numbers from Python or NumPy."""
        with calls.auditor.unchanged(called), same_draws(device), Journal():
            states = _python_draws()
            with torch.compiler.set_stance("force_eager"):
                leaves = [x for x in internals.tree_leaves(run()) if torch.is_tensor(x)]
            own = [x for x in leaves if x.is_floating_point() and all(x is not y for y in tensors)]
            return [(x, x.detach().clone()) for x in own] if states == _python_draws() else None

    with _or_unjudged(calls), calls.aside():
        eager = partial(outputs_of, partial(function, *args, **kwargs))
        if (phase := _differing(partial(outputs_of, graph), eager, sources)) is None:
            return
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


def _differing(traced: _Side, eager: _Side, sources: list[Any]) -> str | None:
    """The phase in which they do. One side's activations are freed before the other's are made."""
    if (meant := eager()) is None:
        return None
    short = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    short = short or any(x.element_size() < 4 for x in (*sources, *(x for x, _ in meant)))
    limit, trained = 0.05 if short else 2e-4, [i for i, x in enumerate(meant) if x[0].requires_grad]
    expected = _gradients({i: meant[i][0] for i in trained}, sources)
    values, meant = [x for _, x in meant], None
    if (found := traced()) is None:
        return None
    paired: dict[int, Any] = {}
    for i, value in enumerate(values):
        alike = [(_gap([own], [value]), x) for x, own in found if own.shape == value.shape]
        gap, nearest = min(alike, key=lambda x: x[0], default=(0.0, None))
        if gap > limit:
            return "forward"
        paired |= {i: nearest} if nearest is not None and i in trained else {}
    if not paired or not sources:
        return ""
    if not (gradients := _gradients({i: x for i, x in paired.items() if x.requires_grad}, sources)):
        return "backward"
    if len(paired) < len(trained):
        expected = _gradients(
            {i: x for i, (x, _) in enumerate(eager() or ()) if i in paired}, sources
        )
    return "backward" if _gap(gradients, expected) > 10 * limit else ""


def _gradients(outputs: dict[int, Any], sources: list[Any]) -> Sequence[Any]:
    """Each output's own gradient is drawn from its number."""
    if not outputs or not sources:
        return ()
    given = [
        x.new_empty(x.shape).normal_(generator=torch.Generator(x.device).manual_seed(i))
        for i, x in outputs.items()
    ]
    return list(torch.autograd.grad(list(outputs.values()), sources, given, materialize_grads=True))


def _gap(found: Sequence[Any], expected: Sequence[Any]) -> float:
    errors = sizes = 0.0
    for pair in zip(found, expected, strict=True):
        a, b = (x.to_dense().to(torch.promote_types(x.dtype, torch.float32)) for x in pair)
        a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
        errors += float(torch.linalg.vector_norm(a - b, dtype=torch.float64)) ** 2
        sizes += float(torch.linalg.vector_norm(b, dtype=torch.float64)) ** 2
    return float((errors / (sizes + 1e-300)) ** 0.5)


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
