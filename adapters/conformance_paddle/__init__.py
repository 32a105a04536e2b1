"""PaddlePaddle: `paddle.vision`'s ResNet-50 in dygraph, `to_static` and `Program` modes."""

from conformance import Adapter, Target

adapter = Adapter(
    name="paddle",
    targets=(
        Target("dynamic"),
        Target("static", static=True),
        Target("program", static=True),
        Target("prim", static=True),
        Target("cinn", static=True),
        Target("prim_cinn", static=True),
    ),
    module="conformance_paddle._build",
    operators=(
        "conformance_paddle._ops_layers",
        "conformance_paddle._ops_optimizers",
        "conformance_paddle._ops_initialisers",
    ),
    axes=("ranks", "accumulation", "channels_last", "tf32", "bfloat16", "float16"),
    requires="paddle",
    install='Run `pip install ".[paddle]"` in a clone, or `pip install paddlepaddle setuptools`.',
)
