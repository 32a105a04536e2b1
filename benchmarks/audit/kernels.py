"""The cases with custom kernels. ``python -m benchmarks.audit.kernels`` tries `assert_kernel`.

That runs in PyTorch's interpreter.
"""

import sys
import time
from typing import Any

from benchmarks.audit.catalogue import Planted

_ANY = ".*"
FAULTS = {
    "gate tail": Planted("forward", _ANY, "Gate", "where a block ends"),
    "gate backward_tail": Planted("backward", _ANY, "Gate", "not the derivative"),
    "gate short_mask": Planted("forward", _ANY, "Gate", "its last element"),
    "gate input_strides": Planted("forward", _ANY, "Gate", "as if that were contiguous"),
    "gate gradient_strides": Planted("backward", _ANY, "Gate", "not the derivative"),
    "gate half_derivative": Planted("backward", _ANY, "Gate", "not the derivative"),
    "gate dropped": Planted("backward", _ANY, "Gate", "is zero"),
    "norm no_upcast": Planted("forward", _ANY, "Norm", "it is not rms_norm"),
    "norm block_divisor": Planted("forward", _ANY, "Norm", "its block's size"),
    "norm fixed_eps": Planted("forward", _ANY, "Norm", "its eps is 1e-05"),
    "norm backward_eps": Planted("backward", _ANY, "Norm", "not the derivative"),
    "norm constant_statistics": Planted("backward", _ANY, "Norm", "not the derivative"),
    "norm last_rows": Planted("backward", _ANY, "Norm", "not the derivative"),
    "softmax zero_padding": Planted("forward", _ANY, "Softmax", "padding counts as zeros"),
    "softmax row_stride": Planted("forward", _ANY, "Softmax", "as if that were contiguous"),
    "loss zero_padding": Planted("forward", _ANY, "Loss", "padding counts as classes"),
    "loss counts_ignored": Planted("forward", _ANY, "Loss", "counts the ignored rows"),
    "loss ignored_gradient": Planted("backward", _ANY, "Loss", "not the derivative"),
    "loss unscaled": Planted("backward", _ANY, "Loss", "scaled by 2"),
}
"""In `scripts/triton_kernels.py`."""
UNTRIGGERED = ["softmax no_maximum"]
"""The script's values are too small for it."""
CONTROLS = ["gate right", "norm right", "norm float16", "softmax right", "loss right"]
_LIGER = (
    "softmax sparsemax relu_squared fused_swiglu geglu rms_norm gemma_norm add_rms_norm "
    "modulated_rms_norm layer_norm group_norm poly_norm attention_residual rope mrope llama4_rope "
    "neighborhood_attention multi_token_attention embedding cross_entropy smoothed_cross_entropy "
    "weighted_cross_entropy linear_cross_entropy biased_linear_cross_entropy grpo kl_divergence "
    "vocabulary_cross_entropy cross_entropy_and_variation jensen_shannon total_variation "
    "stream_coefficients streams_in streams_out dapo dr_grpo luspo cispo sapo vespo gspo "
    "unreduced_grpo score_centering corrected_score_centering scaled_cross_entropy strided_rope"
)
LIGER = _LIGER.split()
"""In `scripts/liger.py`: those that run under Triton's interpreter."""
LIGER_ON_A_GPU = ["swiglu", "dyt", "linear_kl_divergence", "linear_jensen_shannon"]


def searched(case: str) -> str:
    """The report of `assert_kernel`, from an example that is contiguous and fills whole blocks."""
    import torch

    import conformance
    from benchmarks.audit.scripts import triton_kernels as kernels

    kernel, kernels.fault = case.split()
    options: Any = {"dtype": kernels.dtype_for(case.split()), "device": kernels.DEVICE}
    torch.manual_seed(0)
    x, other, weight = (torch.randn(n, **options).requires_grad_() for n in ((4, 32), (4, 32), 32))
    labels = torch.tensor([3, kernels.IGNORED, 31, 0], device=kernels.DEVICE)
    rest = {"gate": [other], "norm": [weight, kernels.EPS], "loss": [labels, "mean"]}
    function, reference = kernels.KERNELS[kernel]
    try:
        return conformance.assert_kernel(function.apply, reference, x, *rest.get(kernel, ()))
    except AssertionError as failure:
        return str(failure)


def main(only: list[str]) -> None:
    missed = 0
    for case in only or [*CONTROLS, *FAULTS, *UNTRIGGERED]:
        start, report = time.perf_counter(), searched(case)
        missed += ("conforms" in report.splitlines()[0]) != (case in CONTROLS)
        print(f"{case} ({time.perf_counter() - start:.0f} s): {report}", flush=True)
    sys.exit(f"{missed} verdicts are wrong" if missed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
