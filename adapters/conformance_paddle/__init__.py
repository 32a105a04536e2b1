"""PaddlePaddle: the built-in models in dygraph, `to_static` and `Program` modes."""

import os

from conformance import Adapter, Target

GPU_BUILD = (
    "Paddle's own index has 3.x builds with CINN, cuDNN and cuBLAS. In an environment without "
    "paddlepaddle, run `pip install -U paddlepaddle-gpu -i "
    "https://www.paddlepaddle.org.cn/packages/stable/cu126/`, with your CUDA version for cu126."
)
TF32_OVERRIDE = os.environ.get("NVIDIA_TF32_OVERRIDE")
"""As it was before Paddle was imported."""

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
    models=("resnet50", "mlp", "gpt2", "llama"),
    axes=("strides", "ranks", "accumulation", "channels_last", "tf32", "bfloat16", "float16"),
    audit="conformance_paddle._audit",
    requires="paddle",
    install=(
        'Run `pip install ".[paddle]"` in a clone, or `pip install paddlepaddle setuptools`. '
        f"For a GPU: {GPU_BUILD}"
    ),
)
