"""Importing OneFlow, whose wheel needs cuBLAS 11 and cuDNN 8 even without a GPU."""

import ctypes
import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from conformance import Refused

TF32_SWITCH = "ONEFLOW_EP_CUDA_ENABLE_TF32_EXECUTION"
# In dependency order. cuDNN opens the last four by name at its first convolution on a GPU.
_LIBRARIES = (
    "cublas/lib/libcublasLt.so.11",
    "cublas/lib/libcublas.so.11",
    "cudnn/lib/libcudnn.so.8",
    "cudnn/lib/libcudnn_ops_infer.so.8",
    "cudnn/lib/libcudnn_ops_train.so.8",
    "cudnn/lib/libcudnn_cnn_infer.so.8",
    "cudnn/lib/libcudnn_cnn_train.so.8",
)


def import_oneflow() -> Any:
    # OneFlow starts a graph before it queues it. A small one whose threads displace the launching
    # thread ends first, and pops an empty queue. Threads of this policy do not displace on waking.
    with suppress(AttributeError, OSError):  # Only Linux has the policy.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ[TF32_SWITCH] = "0"
    for library in _LIBRARIES:
        candidates = (Path(folder, "nvidia", library) for folder in sys.path)
        found = next((path for path in candidates if path.is_file()), None)
        if found:
            ctypes.CDLL(str(found))
    try:
        return importlib.import_module("oneflow")
    except ImportError as error:
        if "libcu" not in str(error):
            raise
        raise Refused(
            f"OneFlow cannot load a CUDA library ({error}). Run `{sys.executable} -m pip install "
            "nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11==11.10.3.66`."
        ) from None


flow = import_oneflow()


def cuda_versions() -> dict[str, str]:
    """Of the cuDNN that is loaded, which OneFlow does not tell."""
    versions = {"cuda": str(flow._oneflow_internal.flags.cuda_version())}
    library = ctypes.CDLL(flow._oneflow_internal.__file__)
    known = hasattr(library, "cudnnGetVersion")
    return versions | {"cudnn": str(library.cudnnGetVersion()) if known else "unknown"}
