"""Converting a layer with `jit.to_static`, and proving what was applied to its program."""

from pathlib import Path
from typing import Any

import paddle

from conformance import Refused
from conformance_paddle import _internals

_COMPOSITES = ("batch_norm", "layer_norm", "gelu", "swiglu")


class StaticLayer:
    """`layer` returns `paddle.in_dynamic_mode()` and its results."""

    def __init__(self, layer: Any, mode: str, graph_folder: str = "", name: str = "") -> None:
        self._folder, self._name = graph_folder, name
        self._prim, self._cinn = "prim" in mode, "cinn" in mode
        if self._prim:
            _internals.decompose_operators()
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
            programs = _programs(converted)
            if self._folder:
                own = f"{len(self._operators)}-{'train' if converted.training else 'eval'}"
                Path(self._folder, f"{self._name or own}.txt").write_text(
                    "\n".join(map(str, programs)), "utf-8"
                )
            self._operators[id(converted)] = self._confirm(operator_names(programs))
        return False, results

    @property
    def operators(self) -> set[str]:
        return {name for names in self._operators.values() for name in names}

    def evidence(self) -> str:
        sizes = ", ".join(str(len(names)) for names in self._operators.values())
        applied = [", decomposed"] * self._prim + [", with CINN kernels"] * self._cinn
        return f"programs of {sizes} operators{''.join(applied)}"

    def _confirm(self, names: list[str]) -> list[str]:
        for composite in _COMPOSITES if self._prim else ():
            if any(composite in name for name in names):
                raise Refused(f"prim was not applied: the program still holds {composite}.")
        if self._cinn and not any("cinn" in name for name in names):
            raise Refused("CINN was not applied: the program holds no CINN kernel.")
        return names


def _programs(converted: Any) -> list[Any]:
    program = converted.program
    if not hasattr(program, "forward_program"):  # Paddle 2
        return [program]
    return [program.forward_program, *([program.backward_program] if converted.training else [])]


def operator_names(programs: list[Any]) -> list[str]:
    operators = (x for program in programs for x in program.global_block().ops)
    return [x.type if hasattr(x, "type") else x.name() for x in operators]
