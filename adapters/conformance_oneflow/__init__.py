"""OneFlow: the built-in models from its own layers, eager and as an `nn.Graph`."""

from conformance import Adapter, Target

adapter = Adapter(
    name="oneflow",
    targets=(Target("dynamic"), Target("static", static=True)),
    module="conformance_oneflow._build",
    operators=(
        "conformance_oneflow._ops_layers",
        "conformance_oneflow._ops_optimizers",
        "conformance_oneflow._ops_initialisers",
    ),
    models=("resnet50", "mlp", "gpt2", "llama"),
    axes=("strides", "ranks", "accumulation", "channels_last", "tf32"),
    audit="conformance_oneflow._audit",
    requires="oneflow",
    install=(
        'Run `pip install ".[oneflow]"` in a clone with Python 3.10 on Linux x86-64, or '
        "`tox -e oneflow --notest`. OneFlow has no wheel for later Pythons or other platforms: "
        "there, build it and pass --python oneflow=PATH."
    ),
)
