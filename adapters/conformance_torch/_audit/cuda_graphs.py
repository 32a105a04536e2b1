"""CUDA graphs that the script captures. Nothing runs in a capture, and a replay cannot be seen."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from conformance_torch._audit import internals
from conformance_torch._audit.calls import Calls

_OPERATOR = "CUDAGraph.replay"
_WHY = "runs kernels that cannot be seen: audit the script without CUDA graphs"


class CudaGraphs:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._auditor, self._capture = calls, calls.auditor, ExitStack()
        self._capturing: Any = None
        self._trains = internals.WeakIdKeyDictionary()
        """The graphs that hold a backward pass."""
        self._updates = internals.WeakIdKeyDictionary()
        """For those that hold an update, its optimizer."""

    def capture_begin(
        self, original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Reading a tensor would end the capture with an error."""
        self._calls.link()
        result = original(graph, *args, **kwargs)
        self._capturing = graph
        self._capture.enter_context(self._auditor.paused())
        self._calls.is_on, was_on = False, self._calls.is_on
        self._capture.callback(setattr, self._calls, "is_on", was_on)
        return result

    def capture_end(self, original: Callable[..., Any], graph: Any, *args: Any) -> Any:
        self._capturing = None
        with self._capture:
            return original(graph, *args)

    def captures_backward(self) -> bool:
        """At the start of a backward pass."""
        if self._capturing is not None:
            self._trains[self._capturing] = True
        return self._capturing is not None

    def see_update(self, optimizer: Any, *_: Any) -> None:
        if self._capturing is not None:
            self._updates[self._capturing] = optimizer

    def replay(self, original: Callable[..., Any], graph: Any) -> Any:
        """Inside a compiled graph, it is judged with that."""
        if self._calls.here.hidden:
            return original(graph)
        auditor, optimizer = self._auditor, self._updates.get(graph)
        auditor.begin_step(graph in self._trains)
        auditor.unjudged("", _OPERATOR, _WHY)
        self._calls.writes.clear()
        result = original(graph)
        if optimizer is not None:
            auditor.end_step(
                optimizer, [x for own in optimizer.param_groups for x in own["params"]]
            )
        return result
