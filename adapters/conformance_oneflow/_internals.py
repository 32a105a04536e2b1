"""What the adapter takes from OneFlow's private API.

The modules that reproducers get a copy of keep their own few.
"""

import importlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any

state_of, optimizers_of = attrgetter("_state"), attrgetter("_opts")
is_compiled, plan_of = attrgetter("_is_compiled"), attrgetter("_full_graph_proto")
describer_of = attrgetter("_generate_conf_for_graph")
"""What tells a graph of an optimizer."""


def set_describer(optimizer: Any, describe: Callable[..., Any]) -> None:
    optimizer._generate_conf_for_graph = describe


def native() -> Any:
    """Imported only now, since its libraries may have to be loaded first."""
    return importlib.import_module("oneflow._oneflow_internal")


def kernels() -> Any:
    return importlib.import_module("oneflow._C")


def children_of(module: Any) -> dict[str, Any]:
    """A module that is still being built has none."""
    return dict(vars(module).get("_modules", {}))


def tensors_of(module: Any) -> dict[str, Any]:
    return {**vars(module).get("_parameters", {}), **vars(module).get("_buffers", {})}


def unsaved_buffers(module: Any) -> dict[str, Any]:
    return {k: module._buffers.get(k) for k in module._non_persistent_buffers_set}


def fetcher() -> Any:
    """The class that reads a loader's batches."""
    from oneflow.utils.data._utils.fetch import _MapDatasetFetcher

    return _MapDatasetFetcher


def schedule() -> Any:
    """The class that all schedules inherit from."""
    from oneflow.nn.optimizer.lr_scheduler import LRScheduler

    return LRScheduler
