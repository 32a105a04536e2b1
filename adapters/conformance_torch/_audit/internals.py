"""The private functions and classes that the audit takes from PyTorch.

A release that lacks one fails here, as the audit starts, and the verdict is inconclusive.
"""

import sys
from functools import reduce
from operator import attrgetter, methodcaller, or_
from typing import Any

import torch
import torch._dynamo
from torch._C import _autograd, _functorch
from torch._dynamo import _trace_wrapped_higher_order_op
from torch._dynamo.output_graph import OutputGraph
from torch._functorch import eager_transforms
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import _engine_run_backward
from torch.distributions.dirichlet import _Dirichlet
from torch.nn.modules import _functions
from torch.utils import _python_dispatch, _pytree, weak

# What the audit wraps, each as its owner and its name there.
BACKWARD = torch.autograd, "_engine_run_backward"
COMPILER = OutputGraph, "call_user_compiler"
TRANSFORM = eager_transforms, "_grad_increment_nesting"
FETCH = torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch"
TRITON = "triton.runtime.jit"
SCHEDULES = "torch.distributed.pipelining.schedules"

DispatchMode = _python_dispatch.TorchDispatchMode
Operator = torch._ops.OpOverload
push_mode = torch._C._push_on_torch_dispatch_stack
count_modes = torch._C._len_torch_dispatch_stack
without_modes = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
decompositions = torch._decomp.decomposition_table
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
storage_at = torch.UntypedStorage._new_with_weak_ptr

run_backward = _engine_run_backward
next_node_number = torch.autograd._get_sequence_nr
keeps_graph = _autograd._get_current_graph_task_keep_graph
DirichletDraw, SyncBatchNorm = _Dirichlet, _functions.SyncBatchNorm

is_transforming = torch._C._are_functorch_transforms_active
outside_transforms = temporarily_clear_interpreter_stack
is_wrapped, unwrapped = _functorch.is_functorch_wrapped_tensor, _functorch.get_unwrapped
is_batched, batch_axis = _functorch.is_batchedtensor, _functorch.maybe_get_bdim

dynamo = torch._dynamo
indexing_under_vmap = _trace_wrapped_higher_order_op.TransformGetItemToIndex
WeakIdKeyDictionary = weak.WeakIdKeyDictionary

WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
"""What a wrapper calls the module inside it."""
CAST = "ToCopyBackward0"
AWAITING = ("wait_tensor", "_wrap_tensor_autograd")
"""The operators that wait for a functional collective's result, or wrap it until then."""
schema_of, scale_of = attrgetter("_schema"), attrgetter("_scale")
hooks_of = attrgetter("_backward_hooks")
communication_hooks = attrgetter("_comm_hooks")
is_view, number_of = methodcaller("_is_view"), methodcaller("_sequence_nr")
nested_sizes = methodcaller("_nested_tensor_size")


def version_of(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def function_of(node: Any) -> Any:
    """The custom function whose backward it is, if any."""
    return getattr(node, "_forward_cls", None)


def children_of(module: Any) -> dict[str, Any]:
    """A module that is still being built has none."""
    return dict(vars(module).get("_modules", {}))


def tensors_of(module: Any) -> dict[str, Any]:
    return {**vars(module).get("_parameters", {}), **vars(module).get("_buffers", {})}


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def local_part(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def unsharded(parameter: Any) -> Any:
    """From FSDP's record of a parameter."""
    return getattr(parameter, "_unsharded_param", None)


def locate_shard(*arguments: Any) -> Any:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(*arguments)


def call_below_modes(function: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An operator's own kernel. A dispatch mode that is on sees the calls that it makes."""
    keys = reduce(or_, map(torch._C._dispatch_keys, tensors))
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
    return function.redispatch(keys & below, *args, **kwargs)


def apply_unwatched(kind: Any, *args: Any) -> Any:
    """A custom function of the audit's own."""
    return super(torch.autograd.Function, kind).apply(*args)


def pop_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


def is_faking() -> bool:
    return bool(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE))


def is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return _autograd._top_saved_tensors_default_hooks(True)


def compiler_settings() -> tuple[Any, Any]:
    """AOTAutograd's and inductor's."""
    return torch._functorch.config, torch._inductor.config


def inductor_primitives() -> Any:
    from torch._inductor import inductor_prims

    return inductor_prims


def is_in_compiled_code() -> bool:
    """Between two graphs of a compiled function, where Dynamo looks at each new frame."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def skip_frame(code: Any) -> None:
    """Dynamo leaves that function alone, but not what it calls."""
    torch._dynamo.eval_frame.skip_code(code)


def arrived(tensor: Any) -> Any:
    """The plain result of a functional collective, which is waited for."""
    return tensor.trigger_wait() if hasattr(type(tensor), "trigger_wait") else tensor


def process_group(given: Any) -> Any:
    """From an argument of a collective operator."""
    if isinstance(given, str):
        return torch.distributed.distributed_c10d._resolve_process_group(given)
    is_boxed = isinstance(given, torch.ScriptObject)
    return torch.distributed.ProcessGroup.unbox(given) if is_boxed else given


def collectives_so_far(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def inner_of(tensor: Any) -> Any:
    """Of a functional collective's result, whether or not it has arrived."""
    return tensor.elem if hasattr(type(tensor), "trigger_wait") else tensor


def stage_trials() -> list[tuple[Any, str]]:
    """The methods that first run a pipeline's stages, once `SCHEDULES` has been imported."""
    module = sys.modules[SCHEDULES]
    single, several = module.PipelineScheduleSingle, module.PipelineScheduleMulti
    return [(single, "_initialize_stage"), (several, "_initialize_stages")]


def triton_launch() -> tuple[Any, str]:
    """The method that launches a kernel and returns it compiled, once `TRITON` is imported."""
    return sys.modules[TRITON].JITFunction, "run"


def triton_code(compiled: Any) -> str:
    """Its intermediate representation, or nothing if a hook kept it from being compiled."""
    return str(getattr(compiled, "asm", {}).get("ttir", ""))
