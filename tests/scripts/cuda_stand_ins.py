"""Trains through kernels that only CUDA has, which get stand-ins on the CPU.

    cuda_stand_ins.py CASE [wrong]

Each stand-in is written with PyTorch's public layers, and takes only the dtype of the real one.
"""

import sys

import torch
from torch import nn
from torch.nn import functional

aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
FACTOR = 1.2 if "wrong" in sys.argv else 1
torch.manual_seed(0)


def stand_in(name):
    def register(function):
        def kernel(*args, **kwargs):
            tensors = [x for x in args if torch.is_tensor(x)]
            if any(x.dtype == torch.float64 for x in tensors):
                raise RuntimeError(f"{name} has no float64 kernel")
            result = function(*args, **kwargs)
            if "backward" in name and "batch_norm" not in name:
                return result
            if torch.is_tensor(result):
                return (result * FACTOR).to(result.dtype)
            return result[0] * FACTOR, *result[1:]

        library.impl(name, kernel, "CPU")

    return register


def attend(q, k, v, seen, kept, rate):
    """As [batch, heads, length, size]. Gives the output, and a function from its gradient."""
    groups = q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(groups, 1) for x in (k, v))
    scale, kept = q.shape[-1] ** -0.5, kept / (1 - rate)
    weights = (q @ k.mT * scale + seen).softmax(-1)

    def gradients(dy):
        slopes = dy @ v.mT * kept
        ds = weights * (slopes - (slopes * weights).sum(-1, keepdim=True)) * scale
        shared = (
            x.unflatten(1, (-1, groups)).sum(2) for x in (ds.mT @ q, (weights * kept).mT @ dy)
        )
        return ds @ k, *shared

    return (weights * kept) @ v, gradients


backwards = []


def remembered(q, k, v, seen, rate):
    kept = torch.rand(*q.shape[:3], k.shape[2]) >= rate
    y, gradients = attend(q, k, v, seen, kept, rate)
    backwards.append(gradients)
    return y, torch.tensor(len(backwards) - 1)


def padded_dropout():
    @stand_in("_scaled_dot_product_efficient_attention")
    def forward(q, k, v, bias, lse, dropout_p=0.0, is_causal=False, *, scale=None):
        if any(n % 4 for n in bias.stride()[:3]):
            raise RuntimeError("attn_bias is not correctly aligned")
        y, number = remembered(q, k, v, bias, dropout_p)
        return y, q.new_zeros(*q.shape[:2], 32), number, torch.tensor(0)

    @stand_in("_scaled_dot_product_efficient_attention_backward")
    def backward(dy, q, k, v, bias, y, lse, seed, *_, **__):
        return *backwards[int(seed)](dy), None

    def run(x):
        q, mask = x.view(1, 13, 2, 8).transpose(1, 2), torch.zeros(1, 1, 13, 16)
        mask[..., 11:] = -torch.inf
        mask = mask[..., :13].expand(1, 2, 13, 13)
        return aten._scaled_dot_product_efficient_attention(q, q * 2, q + 1, mask, True, 0.1)[0]

    return run


def seen_by(starts, length, before):
    at = torch.arange(length)
    sequence = torch.bucketize(at, starts, right=True) if starts is not None else 0 * at
    seen = (sequence[:, None] == sequence) & (at[:, None] >= at) & (at[:, None] - at <= before)
    return seen.float().log()


def heads_first(*tensors):
    return [(x if x.ndim == 4 else x[None]).transpose(1, 2) for x in tensors]


def like(tensors, others):
    return [x.transpose(1, 2).reshape(y.shape) for x, y in zip(tensors, others, strict=True)]


def packed(x):
    return x.view(13, 4, 4), x.view(13, 4, 4)[:, :2] * 2, x.view(13, 4, 4)[:, 2:] + 1


STARTS = torch.tensor([0, 5, 13], dtype=torch.int32)


def flash():
    @stand_in("_flash_attention_forward")
    def forward(q, k, v, starts, _, __, ___, rate, causal, debug, *, window_size_left=None, **more):
        y, number = remembered(*heads_first(q, k, v), seen_by(starts, 13, window_size_left), rate)
        return *like([y], [q]), q.new_zeros(4, 13), number, torch.tensor(0), q.new_zeros(0)

    @stand_in("_flash_attention_backward")
    def backward(dy, q, k, v, *rest, **_):
        return tuple(like(backwards[int(rest[8])](*heads_first(dy)), (q, k, v)))

    settings = STARTS, STARTS, 8, 8, 0.2, True, False
    return lambda x: aten._flash_attention_forward(*packed(x), *settings, window_size_left=3)[0]


def efficient():
    @stand_in("_efficient_attention_forward")
    def forward(q, k, v, bias, starts, *_, **__):
        y, number = remembered(*heads_first(q, k, v), seen_by(starts, 13, 13), 0)
        return *like([y], [q]), q.new_zeros(4, 13), number, torch.tensor(0), 8, 8

    @stand_in("_efficient_attention_backward")
    def backward(dy, q, k, v, *rest, **_):
        return *like(backwards[int(rest[8])](*heads_first(dy)), (q, k, v)), None

    settings = None, STARTS, STARTS, 8, 8, 0.0, 1, True
    return lambda x: aten._efficient_attention_forward(*(y[None] for y in packed(x)), *settings)[0]


def cudnn():
    @stand_in("_cudnn_attention_forward")
    def forward(q, k, v, bias, starts, *_, **__):
        y, number = remembered(*heads_first(q, k, v), seen_by(starts, 13, 13), 0)
        rest = starts.clone(), starts.clone(), 8, 8, number, torch.tensor(0), q.new_zeros(0)
        return *like([y], [q]), q.new_zeros(4, 13), *rest

    @stand_in("_cudnn_attention_backward")
    def backward(dy, q, k, v, y, lse, seed, *_, **__):
        return tuple(like(backwards[int(seed)](*heads_first(dy)), (q, k, v)))

    return lambda x: aten._cudnn_attention_forward(
        *packed(x), None, STARTS, STARTS, 8, 8, True, 0.0, True
    )[0]


def lstm_cell():
    @stand_in("_thnn_fused_lstm_cell")
    def forward(given, hidden, cell, *biases):
        gates = given + hidden + sum(biases)
        state = cell, cell
        zeros = torch.zeros(16, 4)
        return *torch.lstm_cell(gates, state, torch.eye(16), zeros), gates

    return lambda x: (
        x * aten._thnn_fused_lstm_cell(*(y := x.detach(), y.cos(), y[:, :4]), y[0], y[1])[0].sum()
    )


def gru_cell():
    @stand_in("_thnn_fused_gru_cell")
    def forward(given, hidden, state, first, second):
        rows = [
            torch.gru_cell(x[None], h[None], torch.eye(12), torch.zeros(12, 4), first, y + second)
            for x, y, h in zip(given, hidden, state, strict=True)
        ]
        return torch.cat(rows), given.clone()

    def run(x):
        y = x.detach()[:, :12]
        return x * aten._thnn_fused_gru_cell(y, y.cos(), y[:, :4], y[0], y[1])[0].sum()

    return run


def grid_sampler():
    stand_in("cudnn_grid_sampler")(
        lambda x, grid: functional.grid_sample(x, grid, align_corners=True)
    )

    @stand_in("cudnn_grid_sampler_backward")
    def backward(x, grid, dy):
        return aten.grid_sampler_2d_backward(dy, x, grid, 0, 0, True, [True, True])

    return lambda x: aten.cudnn_grid_sampler(x[None, None], x.view(1, 13, 8, 2).tanh())


def synchronised_norm():
    """With one rank, so that each kernel is a part of plain batch norm."""

    def statistics(x, eps):
        return aten.native_batch_norm(x, None, None, None, None, True, 0, eps)[1:]

    @stand_in("batch_norm_gather_stats_with_counts")
    def gather(x, mean, inverse, running_mean, running_var, momentum, eps, counts):
        own = running_mean, running_var, True, momentum, eps
        return aten.native_batch_norm(x, None, None, *own)[1:]

    @stand_in("batch_norm_elemt")
    def normalise(x, weight, bias, mean, inverse, eps):
        return functional.batch_norm(x, mean, inverse**-2 - eps, weight, bias, eps=eps)

    def gradients(dy, x, mean, inverse, weight):
        own = weight, None, None, mean, inverse, True, 1e-5, [True] * 3
        return aten.native_batch_norm_backward(dy, x, *own)

    @stand_in("batch_norm_backward_reduce")
    def sums(dy, x, mean, inverse, weight, *_):
        _, dweight, dbias = gradients(dy, x, mean, inverse, weight)
        return dbias, dweight / inverse, dweight, dbias.clone()

    stand_in("batch_norm_stats")(statistics)
    stand_in("batch_norm_backward_elemt")(lambda *args: gradients(*args[:5])[0])
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    norm, group = nn.BatchNorm1d(16), torch.distributed.group.WORLD
    own = norm.weight, norm.bias, norm.running_mean, norm.running_var, 1e-5, 0.1, group, 1
    return lambda x: nn.modules._functions.SyncBatchNorm.apply(x, *own) * torch.randn(13, 16)


def scaled_product():
    stand_in("_scaled_mm")(lambda a, b, left, right, *_: (a.float() * left) @ (b.float() * right))

    def run(x):
        a, b = (y.to(torch.float8_e4m3fn) for y in (x.detach(), torch.randn(16, 16)))
        return x * torch._scaled_mm(a, b.T, torch.rand(13, 1), torch.rand(1, 16), out_dtype=x.dtype)

    return run


def product_with_dtype():
    stand_in("mm.dtype")(lambda a, b, dtype: a.to(dtype) @ b.to(dtype))
    return lambda x: x * torch.mm(x.detach().half(), torch.randn(16, 16).half(), torch.float32)


def integer_histogram():
    def counts(x, bins, low, high):
        return torch.bincount(x, minlength=bins) * (2 if FACTOR != 1 else 1)

    right = torch.library.get_kernel("aten::histc", "CPU")
    library.impl(
        "histc",
        lambda keys, x, *rest: (
            right.call_boxed(keys, x, *rest) if x.is_floating_point() else counts(x, *rest)
        ),
        "CPU",
        with_keyset=True,
    )
    return lambda x: x * torch.histc(x.argmax(1), 16, 0, 15)


def flexible():
    from torch.nn.attention import flex_attention

    flex_attention._validate_device = lambda *_: None
    slopes = torch.tensor([0.1, 0.3])
    blocks = flex_attention.create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 13, 13, "cpu")

    def backend(graph, _):
        return lambda *args: [y * FACTOR for y in graph(*args)]

    @torch.compile(backend=backend)
    def run(x):
        q = x.view(1, 13, 2, 8).transpose(1, 2)
        biased = lambda score, b, h, q, k: score + slopes[h] * (k - q)  # noqa: E731
        return flex_attention.flex_attention(q, q * 2, q + 1, biased, blocks)

    return run


def tf32(name, call):
    from conformance_torch._audit import table

    table.TF32_DEVICES = ("cpu",)
    torch.backends.cuda.matmul.fp32_precision = "ieee" if FACTOR != 1 else "tf32"
    right = torch.library.get_kernel(f"aten::{name}", "CPU")

    def shortened(x):
        is_single = torch.is_tensor(x) and x.dtype == torch.float32
        return (x.view(torch.int32) & -(2**13)).view(torch.float32) if is_single else x

    kernel = lambda keys, *args: right.call_boxed(keys, *map(shortened, args))  # noqa: E731
    library.impl(name, kernel, "CPU", with_keyset=True)
    return call


def distances():
    return tf32("_euclidean_dist", lambda x: torch.cdist(x, torch.randn(40, 16)))


def bilinear():
    return tf32("_trilinear", lambda x: functional.bilinear(x, x.cos(), torch.randn(3, 16, 16)))


def one_backward_thread():
    def check(gradient):
        print("threads:", torch._C._is_multithreading_enabled())

    return lambda x: (x.register_hook(check), x)[1]


middle, model = globals()[sys.argv[1]](), nn.Linear(8, 16)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(2):
    optimizer.zero_grad()
    middle(model(torch.randn(13, 8))).square().mean().backward()
    optimizer.step()
