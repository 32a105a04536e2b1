"""What the adapter takes from Paddle's private API.

Each is looked up when it is used, so a release that lacks one still runs all that does not need it.
The modules that reproducers get a copy of keep their own few.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import paddle
from paddle.base import core

# Tensors.
is_initialized, stored_gradient = methodcaller("_is_initialized"), methodcaller("_grad_ivar")


def shares_memory(a: Any, b: Any) -> bool:
    return bool(a._is_shared_buffer_with(b))


def add_hook(tensor: Any, hook: Callable[[Any], None]) -> Callable[[], Any]:
    """Returns what removes it."""
    return partial(tensor._remove_grad_hook, tensor._register_grad_hook(hook))


def place_of(device: str) -> Any:
    return paddle.framework._get_paddle_place(device)


# Layers.
parameters_of, buffers_of = attrgetter("_parameters"), attrgetter("_buffers")
unsaved_buffers = attrgetter("_non_persistable_buffer_names_set")
replicated = attrgetter("_layers")
"""The layer inside a `DataParallel`."""
RECOMPUTE_BY_HOOKS = "_recompute_without_reentrant"


def children_of(layer: Any) -> dict[str, Any]:
    """A layer that is still being built has none."""
    return dict(vars(layer).get("_sub_layers", {}))


def tensors_of(layer: Any) -> dict[str, Any]:
    return {**vars(layer).get("_parameters", {}), **vars(layer).get("_buffers", {})}


def cast_floats(layer: Any, dtype: str) -> None:
    layer._to_impl(dtype=dtype, floating_only=True)


# Kernels and graphs.
is_training = methodcaller("_is_train_mode")


def kernels() -> Any:
    return paddle._C_ops


def decompose_operators() -> None:
    core._set_prim_all_enabled(True)


def is_compiling(function: Any) -> bool:
    """Whether a call of that `to_static` function runs a graph."""
    return not function._property and function._program_trans.enable_to_static


def program_in(compiled: Any) -> Any:
    return getattr(compiled, "_program", compiled)


# Mixed precision.
scale_of, good_steps = attrgetter("_scale"), attrgetter("_incr_count")


def set_scale(scaler: Any, scale: Any, steps: int) -> None:
    scaler._scale, scaler._incr_count = scale, steps


def autocast() -> tuple[Any, ...]:
    own = core._get_amp_attrs()
    return own._amp_dtype, own._amp_level, own._use_promote, core._get_amp_op_list()


def set_autocast(dtype: str, level: Any, promote: bool, lists: Any) -> None:
    own = core._get_amp_attrs()
    own._amp_dtype, own._amp_level, own._use_promote = dtype, level, promote
    core._set_amp_op_list(*lists)


# Optimizers.
clipping_of, coefficient_of = attrgetter("_grad_clip"), attrgetter("_coeff")
decay_filter, rate_ratio = attrgetter("_apply_decay_param_fun"), attrgetter("_lr_ratio")
accumulators, loaded_accumulators = attrgetter("_accumulators"), attrgetter("_accumulators_holder")
fused_parameters = attrgetter("_param_dict")


def create_accumulators(optimizer: Any, block: Any, parameters: list[Any]) -> None:
    optimizer._create_accumulators(block, parameters)


def accumulator(optimizer: Any, name: str, parameter: Any) -> Any:
    return optimizer._get_accumulator(name, parameter)


def parameter_groups(optimizer: Any) -> list[Any]:
    return getattr(optimizer, "_param_groups", None) or []


def defaults_of(optimizer: Any) -> dict[str, Any]:
    return getattr(optimizer, "_default_dict", {})


def found_overflow(optimizer: Any) -> Any:
    return getattr(optimizer, "_auxiliary_vars", {}).get("found_inf")


def gradient_factor(optimizer: Any) -> float:
    return getattr(optimizer, "_rescale_grad", 1.0)


def keeps_masters(optimizer: Any) -> bool:
    return getattr(optimizer, "_multi_precision", False)


def master_weights(optimizer: Any) -> dict[str, Any]:
    return getattr(optimizer, "_master_weights", {})


def is_variant(optimizer: Any) -> bool:
    return any(
        getattr(optimizer, x, False) for x in ("_amsgrad", "_lazy_mode", "_use_multi_tensor")
    )


def fetcher() -> Any:
    """The class that reads a loader's batches."""
    from paddle.io.dataloader.fetcher import _MapDatasetFetcher

    return _MapDatasetFetcher
