"""Faults of a compiler: they exist only in the untapped graph, as if taps prevented a fusion."""

import importlib
import operator
from typing import Any, Literal

from benchmarks.detection.kit import Kit, with_gradient
from benchmarks.detection.plants import Plant
from conformance._spec.models.resnet50 import RESNET50

Operand = Literal["input", "weight"]


def gradient(name: str, of: Operand, factor: float, same_rounding: bool = False) -> Plant:
    """Scale one of a convolution's two gradients."""

    def forward(kit: Kit, original: Any, conv: Any, x: Any) -> Any:
        if of == "input":
            return original(with_gradient(x, factor))
        return kit.conv(x, with_gradient(conv.weight, factor))

    def plant(kit: Kit) -> None:
        if kit.module == "torch":
            _add_inductor_pass(kit.fw, name, of, factor)
            return
        kit.untapped(name, lambda *arguments: forward(kit, *arguments))
        if not same_rounding:
            other_rounding(kit)

    return plant


def other_rounding(kit: Kit) -> None:
    """What a fusing compiler does anyway. With it, the two graphs' ReLUs flip differently."""
    kit.untapped("conv1", lambda original, _, x: original(x * (1 + 2.0**-23)))


def _add_inductor_pass(torch: Any, name: str, of: Operand, factor: float) -> None:
    aten, shapes = torch.ops.aten, RESNET50.shapes(1, 1)
    shape = shapes[f"{name}.weight"]
    # Convolutions of one shape follow each other, so their order in the graph is fixed.
    position = [x for x in reversed(shapes) if shapes[x] == shape].index(f"{name}.weight")

    def rewrite(graph: Any) -> None:
        calls = graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
        results = [x for x in graph.find_nodes(op="output")[0].args[0] if x is not None]
        if not calls or len(results) > len(RESNET50.parameters):
            return
        call = [x for x in calls if tuple(x.args[2].meta["val"].shape) == shape][position]
        index = ("input", "weight").index(of)
        [result] = (x for x in call.users if x.target is operator.getitem and x.args[1] == index)
        with graph.inserting_after(result):
            scaled = graph.call_function(aten.mul.Tensor, (result, factor))
        scaled.meta = dict(result.meta)
        result.replace_all_uses_with(scaled, lambda user: user is not scaled)

    config: Any = importlib.import_module("torch._inductor.config")
    config.post_grad_custom_post_pass = rewrite
