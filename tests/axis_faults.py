"""Faults of data parallelism and mixed precision, planted in the frameworks under the adapters."""

LEFT_OUT = "layer2.1.conv2.weight"

_TORCH = """
import torch, torch.distributed as dist
DDP = torch.nn.parallel.DistributedDataParallel
create = DDP.__init__
"""
_PADDLE = """
import paddle, paddle.distributed as dist
create = paddle.DataParallel.__init__
"""
_ONEFLOW = """
from conformance_oneflow._libraries import flow
create = flow.nn.parallel.DistributedDataParallel
"""

RANK_FAULTS = {
    ("torch", "summed"): _TORCH
    + """
def total(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda x: x.value()[0])
def summing(self, module):
    create(self, module)
    self.register_comm_hook(None, total)
DDP.__init__ = summing
""",
    ("torch", "left_out"): _TORCH
    + f"""
def ignoring(self, module):
    DDP._set_params_and_buffers_to_ignore_for_model(module, ["model.{LEFT_OUT}"])
    create(self, module)
DDP.__init__ = ignoring
""",
    ("torch", "same_shard"): _TORCH + "dist.get_rank = lambda *_: 0",
    ("paddle", "summed"): _PADDLE
    + """
def without_reducer(self, layer):
    create(self, layer)
    self.grad_need_sync = False
paddle.DataParallel.__init__ = without_reducer
step = paddle.optimizer.Momentum.step
def summing(self):
    for parameter in self._parameter_list:
        dist.all_reduce(parameter.grad)
    step(self)
paddle.optimizer.Momentum.step = summing
""",
    ("paddle", "left_out"): _PADDLE
    + f"""
def ignoring(self, layer):
    dict(layer.model.named_parameters())["{LEFT_OUT}"].no_sync = True
    create(self, layer)
paddle.DataParallel.__init__ = ignoring
""",
    ("paddle", "same_shard"): _PADDLE + "dist.get_rank = lambda *_: 0",
    ("oneflow", "summed"): _ONEFLOW
    + """
def summing(model):
    flow.env.get_world_size = lambda: 1
    return create(model)
flow.nn.parallel.DistributedDataParallel = summing
""",
    ("oneflow", "left_out"): _ONEFLOW
    + f"""
def ignoring(model):
    parameter = dict(model.named_parameters())["{LEFT_OUT}"].requires_grad_(False)
    create(model)
    parameter.requires_grad_(True)
flow.nn.parallel.DistributedDataParallel = ignoring
""",
    ("oneflow", "same_shard"): _ONEFLOW + "flow.env.get_rank = lambda: 0",
}

CLEARED_BETWEEN_MICRO_BATCHES = """
from conformance_torch._model import Network
forward = Network.forward
def clearing(self, *inputs):
    self.zero_grad()
    return forward(self, *inputs)
Network.forward = clearing
"""

NOT_UNSCALED = """
import torch
unscale = torch.amp.GradScaler._unscale_grads_
torch.amp.GradScaler._unscale_grads_ = lambda self, optimizer, inverse, *rest: unscale(
    self, optimizer, torch.ones_like(inverse), *rest
)
"""

STEPS_ON_OVERFLOW = """
import torch
torch.amp.GradScaler._maybe_opt_step = lambda self, optimizer, *_: optimizer.step()
"""

NO_AUTOCAST = """
import contextlib, torch
torch.autocast = lambda *_, **__: contextlib.nullcontext()
"""


def scaled_gradient(layer, of_weight):
    """One layer's weight gradient, or its input gradient, is 5% too large."""
    return f"""
import torch, torchvision
class Louder(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, dy: 1.05 * dy)
create = torchvision.models.resnet50
def planted(**settings):
    model = create(**settings)
    layer = model.get_submodule("{layer}")
    if {of_weight}:
        layer.weight.register_hook(lambda gradient: 1.05 * gradient)
    else:
        layer.register_forward_pre_hook(lambda _, inputs: Louder.apply(*inputs))
    return model
torchvision.models.resnet50 = planted
"""


def dying(rank, how):
    """In the middle of its first backward pass, while the other rank waits in the all-reduce."""
    return f"""
import os, signal, torch
def end(*_):
    print("its last words", flush=True)
    {how}
if os.environ["RANK"] == "{rank}":
    torch.Tensor.backward = end
"""


# Paddle turns its scaler off on a CPU. This turns it on, in float32, overflowing above 2 ** 14.
PADDLE_SCALER_ON_A_CPU = """
import dataclasses, types
import paddle.amp.grad_scaler
from conformance_paddle._precision import Precision
place = types.SimpleNamespace(is_gpu_place=lambda: True)
paddle.amp.grad_scaler._dygraph_tracer = lambda: types.SimpleNamespace(_expected_place=place)
create, scale = Precision.__init__, Precision.scale
Precision.__init__ = lambda self, setup: create(self, dataclasses.replace(setup, device="cuda"))
# A CPU has no float16 kernels, so the first convolution's output is short only until its hooks
# have seen it. The logits are float32, as they are before Paddle 3.3.1.
watch = Precision.watch
def short_for_a_moment(self, layer):
    kept = []
    layer.register_forward_post_hook(lambda _, x, y: kept.append(y) or y.astype("float16"))
    watch(self, layer)
    layer.register_forward_post_hook(lambda *_: kept.pop())
Precision.watch = short_for_a_moment
Precision.scale = lambda self, x: scale(self, x) * float("inf" if self.loss_scale() > 2**14 else 1)
"""
