"""Converting a layer with `jit.to_static`, and proving what was applied to its program."""

from typing import Any

import paddle

from conformance import Refused


class StaticLayer:
    """`layer` returns `paddle.in_dynamic_mode()` and its results."""

    def __init__(self, layer: Any, mode: str) -> None:
        self._prim, self._cinn = "prim" in mode, "cinn" in mode
        if self._prim:
            paddle.base.core._set_prim_all_enabled(True)
        backend = "CINN" if self._cinn else None
        self._layer = paddle.jit.to_static(layer, full_graph=True, backend=backend)
        self._operators: dict[int, list[str]] = {}

    def __call__(self, *arguments: Any) -> Any:
        eager, results = self._layer(*arguments)
        if eager:
            raise Refused(
                "jit.to_static fell back silently to dygraph. Check paddle.jit.enable_to_static."
            )
        _, (_, converted) = self._layer.forward.program_cache.last()
        if id(converted) not in self._operators:
            self._operators[id(converted)] = self._confirm(_operator_names(converted))
        return False, results

    def evidence(self) -> str:
        sizes = ", ".join(str(len(names)) for names in self._operators.values())
        applied = [", batch norm decomposed"] * self._prim + [", with CINN kernels"] * self._cinn
        return f"programs of {sizes} operators{''.join(applied)}"

    def _confirm(self, names: list[str]) -> list[str]:
        if self._prim and any("batch_norm" in name for name in names):
            raise Refused("prim was not applied: the program still holds batch_norm.")
        if self._cinn and not any("cinn" in name for name in names):
            raise Refused("CINN was not applied: the program holds no CINN kernel.")
        return names


def _operator_names(converted: Any) -> list[str]:
    program = converted.program
    if not hasattr(program, "forward_program"):  # Paddle 2
        return [operator.type for operator in program.global_block().ops]
    parts = [program.forward_program, *([program.backward_program] if converted.training else [])]
    return [operator.name() for part in parts for operator in part.global_block().ops]
