"""Kernels that have no float64 form on the CPU, or that draw random numbers, in other terms."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from conformance_torch._audit import attention, cuda_only, internals, quantizing
from conformance_torch._audit.alone import Table
from conformance_torch._audit.tensors import random_state, unseen

aten = torch.ops.aten
LARGE = 2**18
_CTC = ("_ctc_loss", "_cudnn_ctc_loss")


def _lstm_layer(a: Any) -> Any:
    hidden, cell, outputs = a.hx_, a.cx_, []
    for x in a.input.flip(0) if a.reverse else a.input:
        gates = x @ a.weight0.T + hidden @ a.weight1.T
        hidden, cell = cuda_only.lstm_cell(
            gates + a.weight2 + a.weight3 if a.has_biases else gates, cell
        )
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if a.reverse else outputs), hidden, cell


def _recurrent(a: Any) -> Any:
    function = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[a.mode]
    if a.train and a.dropout:
        raise NotImplementedError("cuDNN keeps its dropout masks to itself")
    state = a.hx if a.cx is None else (a.hx, a.cx)
    rest = (a.weight, a.weight_stride0 > 3, a.num_layers, 0.0, a.train, a.bidirectional)
    if a.batch_sizes:
        return function(a.input, torch.tensor(a.batch_sizes), state, *rest)
    return function(a.input, state, *rest, a.batch_first)


def _batch_norm(a: Any) -> Any:
    momentum = vars(a).get("momentum", vars(a).get("exponential_average_factor"))
    rest = (vars(a).get("training", True), momentum, vars(a).get("eps", vars(a).get("epsilon")))
    return aten.native_batch_norm(a.input, a.weight, a.bias, a.running_mean, a.running_var, *rest)[
        0
    ]


def _grouped_product(a: Any) -> Any:
    x, other = a.self, a.mat2
    if a.offs is None:
        return x @ other
    spans = [slice(*pair) for pair in zip([0, *a.offs.tolist()], a.offs.tolist(), strict=False)]
    if other.ndim == 3:
        rows = torch.cat([x[span] @ own for span, own in zip(spans, other, strict=True)])
        return torch.nn.functional.pad(rows, (0, 0, 0, len(x) - len(rows)), value=torch.nan)
    if x.ndim == 3:
        return torch.cat([own @ other[:, span] for span, own in zip(spans, x, strict=True)], 1)
    return torch.stack([x[:, span] @ other[span] for span in spans])


def _rms_norm(a: Any) -> Any:
    axes = list(range(-len(a.normalized_shape), 0))
    eps = torch.finfo(torch.float32).eps if a.eps is None else a.eps
    unit = a.input * (a.input.square().mean(axes, keepdim=True) + eps).rsqrt()
    return unit if a.weight is None else unit * a.weight


def _likelihood(a: Any) -> Any:
    """With the divisor as a constant, each row's gradient can be judged by itself."""
    total = aten.nll_loss_forward(a.self, a.target, a.weight, 2, a.ignore_index)[0]
    return total / a.drawn


def _ctc(a: Any) -> Any:
    lengths = a.input_lengths, a.target_lengths
    return aten._ctc_loss(a.log_probs, a.targets, *lengths, a.blank, a.zero_infinity)[0]


def _is_normalised(scores: Any) -> bool:
    """They may have been rounded to bfloat16 on the way. Nothing keeps a parameter normalised."""
    if internals.base_of(scores).is_leaf:
        return False
    with unseen():
        own = scores.detach()
        was_short = any(own.to(x).to(own.dtype).equal(own) for x in (torch.bfloat16, torch.half))
        return bool((own.double().logsumexp(-1).abs() <= (2**-5 if was_short else 2**-16)).all())


def _ctc_of_probabilities(a: Any) -> Any:
    """torch's gradient is that of the loss plus each frame's total probability, which is constant
    for scores that stay normalised. The kernel's own gradient has that term already."""
    loss, excess = _ctc(a), a.log_probs.detach().exp().sum(-1) - a.drawn
    in_use = torch.arange(len(excess))[:, None] < torch.as_tensor(a.input_lengths).cpu()
    in_use = in_use.to(excess.device)
    return loss + (excess * in_use).sum(0) * loss.isfinite()


def _top_in_any_order(a: Any) -> Any:
    """The true values, in the order of the elements that the kernel chose."""
    chosen = a.self.gather(a.dim, a.drawn)
    ranks = chosen.argsort(a.dim, descending=a.largest).argsort(a.dim)
    true = a.self.detach().topk(a.k, a.dim, a.largest).values.gather(a.dim, ranks)
    # Of equal elements, any may be the one that gets the gradient.
    return chosen.where(chosen == true, true), a.drawn


def _symmetric(x: Any) -> Any:
    """torch's gradient is that of a symmetric matrix, though the kernel reads one triangle."""
    return (x + x.mH) / 2 if (x - x.mH).norm() <= 1e-3 * x.norm() else x


def _signs(vectors: Any, found: Any) -> Any:
    """Each column's is free, so it is taken from the kernel's."""
    overlap = (vectors.detach().conj() * found).sum(-2, keepdim=True)
    return overlap.sgn().where(overlap != 0, 1)


def _eigenvectors(a: Any) -> Any:
    values, vectors = torch.linalg.eigh(_symmetric(a.A), a.UPLO)
    return (values, vectors * _signs(vectors, a.drawn)) if a.compute_v else values


def _singular_vectors(a: Any) -> Any:
    left, values, right = torch.linalg.svd(a.A, full_matrices=False)
    if not a.compute_uv:
        return a.drawn, values
    if a.full_matrices and a.A.shape[-1] != a.A.shape[-2]:
        raise NotImplementedError("with full_matrices, it has more than one right result")
    signs = _signs(left, a.drawn)
    return left * signs, values, right * signs.mH


EQUIVALENTS: dict[str, Callable[[Any], Any]] = {
    "native_dropout": lambda a: (
        a.input * a.drawn / (1 - a.p) if a.train and a.p < 1 else a.input * a.drawn
    ),
    "rrelu_with_noise": lambda a: a.self * a.drawn,
    "rrelu_with_noise_": lambda a: a.self.mul_(a.drawn),
    "_softmax": lambda a: a.self.softmax(a.dim),
    "_log_softmax": lambda a: a.self.log_softmax(a.dim),
    "mkldnn_rnn_layer": _lstm_layer,
    "_cudnn_rnn": _recurrent,
    "_grouped_mm": _grouped_product,
    "_coalesce": lambda a: a.self.clone(),
    "linalg_cholesky_ex": lambda a: torch.linalg.cholesky_ex(_symmetric(a.self), upper=a.upper),
    "_linalg_eigh": _eigenvectors,
    "_linalg_svd": _singular_vectors,
    "_fused_rms_norm": _rms_norm,
    "_cudnn_ctc_loss": _ctc,
    **attention.EQUIVALENTS,
    **cuda_only.EQUIVALENTS,
    **quantizing.EQUIVALENTS,
    **dict.fromkeys(
        ("cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_with_update"), _batch_norm
    ),
}


def equivalent(name: str, named: Table) -> Callable[[Table], Any] | None:
    """`named` are the call's own arguments. `drawn` is added to those that the result takes."""
    function = EQUIVALENTS.get(name)
    if is_large_mean(name, named):
        function = _likelihood
    elif name.startswith("rrelu") and not named["training"]:
        return None
    elif name in _CTC and _is_normalised(named["log_probs"]):
        function = _ctc_of_probabilities
    elif name in ("mm", "bmm", "addmm", "baddbmm") and "out_dtype" in named:
        function = cuda_only.of_product_with_dtype(name)
    elif name == "topk" and not named["sorted"]:
        function = _top_in_any_order
    return function and (lambda given: function(SimpleNamespace(**given)))


def is_large_mean(name: str, named: Table) -> bool:
    return bool(
        name == "nll_loss_forward" and named["reduction"] == 1 and named["self"].numel() > LARGE
    )


def state_before(function: Any, named: Table) -> Any:
    """The generator's, if the call is about to draw from it."""
    draws = torch.Tag.nondeterministic_seeded in function.tags and named.get("dropout_p", 1)
    tensors = [x for x in named.values() if isinstance(x, torch.Tensor)]
    return random_state(tensors[0].device) if draws and tensors else None


def drawn_by(function: Any, named: Table, results: list[Any], state: Any) -> Any:
    """What a finished call's equivalent needs besides its arguments, such as a random mask."""
    name = function.overloadpacket.__name__
    if name in ("native_dropout", "_linalg_eigh") or is_large_mean(name, named):
        return results[1]
    if name == "topk" and not named["sorted"]:
        return results[1]
    if name == quantizing.OBSERVED:
        return torch.stack([named["scale"].reshape(-1), named["zero_point"].reshape(-1).float()])
    if name == "_linalg_svd":
        return results[0]
    if name in _CTC and _is_normalised(scores := named["log_probs"]):
        return scores.detach().double().exp().sum(-1)
    if name.startswith("rrelu_with_noise") and "noise" in named and named.get("training"):
        return named["noise"]
    if name in attention.FUSED and named["dropout_p"]:
        return attention.kept_by_dropout(function, named, state)
    return None
