"""PyTorch: the built-in models, eager and under ``torch.compile``."""

from conformance import Adapter, Target

adapter = Adapter(
    name="torch",
    targets=(
        Target("dynamic"),
        Target("static", static=True, slow=True),
        Target("aot", static=True),
    ),
    module="conformance_torch._trainer",
    operators=(
        "conformance_torch._ops_layers",
        "conformance_torch._ops_optimizers",
        "conformance_torch._ops_initialisers",
    ),
    models=("resnet50", "mlp", "gpt2", "llama"),
    axes=("strides", "ranks", "accumulation", "channels_last", "tf32", "bfloat16", "float16"),
    audit="conformance_torch._audit",
    bisector="conformance_torch._bisector",
    requires="torch",
    install='Run `pip install ".[torch]"` in a clone, or `pip install torch torchvision`.',
)
