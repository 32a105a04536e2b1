"""Waiting for a device, and asking Paddle what it ran there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

Event = tuple[str, int, int, str]

_OPERATORS = ("Operator", "DygraphKernelLaunch")
_WHOLE_PROGRAM = re.compile("Dy2St|run_program", re.IGNORECASE)
"""These only wait for the executor's threads, whose operators are events too."""
_DECORATION = re.compile(r"^(pd_op\.|Global_)| (kernel launch|dygraph)$")


def synchronise(device: str) -> None:
    if device != "cpu":
        paddle.device.synchronize(device.replace("cuda", "gpu"))


def peak_memory(device: str) -> int:
    """Before 3.1, Paddle cannot reset it."""
    module = paddle.device.cuda if device.startswith("cuda") else paddle.device
    peak = int(module.max_memory_allocated())
    if hasattr(module, "reset_max_memory_allocated"):
        module.reset_max_memory_allocated()
    return peak


@contextmanager
def profile(device: str) -> Iterator[list[Event]]:
    targets = None if device != "cpu" else [paddle.profiler.ProfilerTarget.CPU]
    events: list[Event] = []
    with paddle.profiler.Profiler(targets=targets, on_trace_ready=lambda _: None) as profiler:
        yield events
    for root in profiler.profiler_result.get_data().values():
        events += (*_operators(root), *_kernels(root))


def _operators(node: Any) -> list[Event]:
    """Only the innermost: the others are the same operator's wrappers."""
    inner = [event for child in node.children_node for event in _operators(child)]
    if inner or node.type.name not in _OPERATORS or _WHOLE_PROGRAM.search(node.name):
        return inner
    name = _DECORATION.sub("", node.name)
    return [(name, node.start_ns, node.end_ns - node.start_ns, f"thread {node.thread_id}")]


def _kernels(node: Any) -> Iterator[Event]:
    for x in (x for call in node.runtime_node for x in call.device_node):
        yield x.name, x.start_ns, x.end_ns - x.start_ns, f"device {x.stream_id}"
    for child in node.children_node:
        yield from _kernels(child)
