"""ONNX Runtime: an ONNX ResNet-50, trained through the gradient graph that it generates."""

from pathlib import Path

from conformance import Adapter, Target

adapter = Adapter(
    name="onnx",
    targets=(Target("static", static=True),),
    module="conformance_onnx._build",
    requires="onnxruntime",
    install='Run `pip install ".[onnx]"` in a clone, with Python 3.12 or older on x86-64.',
    divergences=str(Path(__file__).with_name("divergences.toml")),
    options=("model",),
)
