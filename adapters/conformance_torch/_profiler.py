"""Waiting for a device, and asking PyTorch what it ran there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

Event = tuple[str, int, int, str]


def synchronise(device: str) -> None:
    if device != "cpu":
        torch.get_device_module(device).synchronize(device)


def peak_memory(device: str) -> int:
    module = torch.get_device_module(device)
    peak = int(module.max_memory_allocated(device))
    module.reset_peak_memory_stats(device)
    return peak


@contextmanager
def profile(device: str) -> Iterator[list[Event]]:
    activities = None if device != "cpu" else [torch.profiler.ProfilerActivity.CPU]
    events: list[Event] = []
    with torch.profiler.profile(activities=activities) as profiler:
        yield events
    for x in profiler.profiler.kineto_results.events():
        on_host = x.device_type() == torch.autograd.DeviceType.CPU
        lane = f"thread {x.start_thread_id()}" if on_host else f"device {x.device_resource_id()}"
        if on_host or not x.is_user_annotation():
            generated = x.name().startswith("## Call CompiledFxGraph")
            name = "inductor's generated kernels" if generated else x.name()
            events.append((name, x.start_ns(), x.duration_ns(), lane))
