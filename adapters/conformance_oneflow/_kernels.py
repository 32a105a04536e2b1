"""Which of a GPU's kernels may run."""

from conformance_oneflow._libraries import flow


def choose_kernels(device: str, repeatable: bool) -> None:
    """Unless they must be repeatable, the choice is left to OneFlow, as users do."""
    if not device.startswith("cuda") or not repeatable:
        return
    for name in ("cudnn_conv_heuristic_search_algo", "cudnn_conv_use_deterministic_algo_only"):
        # The second has no public setter.
        flow.framework.config_util._set_resource_attr(["cudnn_conf", name], True, bool)
    # Kernels read the session's settings, and eager mode alone would never start it.
    flow.framework.session_context.GetDefaultSession().TryInit()
