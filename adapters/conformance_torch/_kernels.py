"""Which of a device's kernels may run."""

import os

import torch


def choose_kernels(device: str, repeatable: bool) -> None:
    """Without TF32. Unless they must be repeatable, the choice is left to torch, as users do."""
    if device == "cpu":
        return
    # Some operators have no repeatable kernel. They are still judged, and a pin would show it.
    torch.use_deterministic_algorithms(repeatable, warn_only=True)
    if repeatable:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
