"""What the installed ONNX Runtime can train. Its inference builds lack the gradient builder."""

import importlib.util

import onnxruntime
from onnxruntime.capi import _pybind_state as runtime

from conformance import Environment, Setup, Trainer, Unavailable
from conformance_onnx._profiler import profile

__all__ = ["build", "environment", "profile"]

_ERRORS_ONLY = 3


def environment(mode: str, device: str) -> Environment:
    if device != "cpu":
        raise Unavailable("the ONNX Runtime adapter runs only on the CPU. Use --device cpu.")
    if not hasattr(runtime, "GradientGraphBuilder") or not importlib.util.find_spec("onnx"):
        raise Unavailable("training needs the packages onnxruntime-training-cpu and onnx.")
    import onnx

    return Environment(versions={"onnx": onnxruntime.__version__, "onnx_format": onnx.__version__})


def build(setup: Setup) -> Trainer:
    from conformance_onnx._trainer import OnnxTrainer

    if setup.dtype != "float32":
        raise Unavailable("ONNX Runtime has convolutions only in float32.")
    plain = setup.implementation == "default" and not (setup.clip_norm or setup.clip_value)
    if setup.optimizer != "sgd" or not plain:
        raise Unavailable("the ONNX Runtime adapter has only SGD, without clipping.")
    onnxruntime.set_default_logger_severity(_ERRORS_ONLY)
    return OnnxTrainer(setup)
