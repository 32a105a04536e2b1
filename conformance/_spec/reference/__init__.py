"""The executable specification: ResNet-50 training in plain NumPy, itself an adapter."""

from conformance._core.contract import Adapter, Target

adapter = Adapter(
    name="reference",
    targets=(Target("reference"),),
    module="conformance._spec.reference.trainer",
    requires="numpy",
    install="Run `pip install numpy`.",
    axes=("ranks", "accumulation"),
)
