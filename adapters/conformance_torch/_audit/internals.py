"""The private functions and classes that the audit takes from PyTorch.

A release that lacks one fails here, as the audit starts, and the verdict is inconclusive.
"""

from typing import Any

import torch
import torch._dynamo
from torch._C import _autograd, _functorch
from torch._dynamo.output_graph import OutputGraph
from torch._functorch import eager_transforms
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import _engine_run_backward
from torch.distributions.dirichlet import _Dirichlet
from torch.utils import _python_dispatch, _pytree

# What the audit wraps, each as its owner and its name there.
BACKWARD = torch.autograd, "_engine_run_backward"
COMPILER = OutputGraph, "call_user_compiler"
TRANSFORM = eager_transforms, "_grad_increment_nesting"

DispatchMode = _python_dispatch.TorchDispatchMode
Operator = torch._ops.OpOverload
push_mode = torch._C._push_on_torch_dispatch_stack
count_modes = torch._C._len_torch_dispatch_stack
without_modes = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
decompositions = torch._decomp.decomposition_table
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
storage_at = torch.UntypedStorage._new_with_weak_ptr

run_backward = _engine_run_backward
next_node_number = torch.autograd._get_sequence_nr
keeps_graph = _autograd._get_current_graph_task_keep_graph
DirichletDraw = _Dirichlet

is_transforming = torch._C._are_functorch_transforms_active
outside_transforms = temporarily_clear_interpreter_stack
is_wrapped, unwrapped = _functorch.is_functorch_wrapped_tensor, _functorch.get_unwrapped
is_batched, batch_axis = _functorch.is_batchedtensor, _functorch.maybe_get_bdim

dynamo = torch._dynamo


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
