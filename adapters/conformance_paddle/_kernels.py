"""Which of a GPU's kernels may run."""

from contextlib import suppress

import paddle


def choose_kernels(device: str, repeatable: bool, tf32: bool = False) -> None:
    """Unless they must be repeatable, the choice is left to Paddle and the user's `FLAGS_*`."""
    if not device.startswith("cuda"):
        return
    if repeatable:
        paddle.set_flags(
            {"FLAGS_cudnn_deterministic": True, "FLAGS_cudnn_exhaustive_search": False}
        )
    paddle.base.core.set_cublas_switch(tf32)
    paddle.base.core.set_cudnn_switch(tf32)
    for flag in ("FLAGS_cublas_allow_tf32", "FLAGS_cudnn_allow_tf32"):
        with suppress(ValueError):  # Only the later releases have them.
            paddle.set_flags({flag: tf32})
