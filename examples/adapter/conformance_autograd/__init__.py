"""The declaration. The suite imports it to list targets, so it imports no framework."""

from conformance import Adapter, Target

adapter = Adapter(
    name="autograd",
    targets=(Target("dynamic"),),
    module="conformance_autograd.trainer",
    requires="autograd",
    install="Run `pip install autograd`.",
)
