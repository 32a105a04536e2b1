"""TVM: the whole training step as one Relax function, compiled and run on the VM."""

from pathlib import Path

from conformance import Adapter, Target

adapter = Adapter(
    name="tvm",
    targets=(
        Target("unfused", static=True, slow=True),
        Target("fused", static=True, slow=True, agrees_with="unfused"),
    ),
    module="conformance_tvm._trainer",
    requires="tvm",
    install='Run `pip install ".[tvm]"` in a clone, or `tox -e tvm --notest`.',
    divergences=str(Path(__file__).with_name("divergences.toml")),
    options=("tuning_log",),
)
