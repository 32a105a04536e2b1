"""Compiling a function for a mode, and proving that it ran compiled."""

import importlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from conformance import Refused
from conformance_torch._ops_calls import BACKENDS

_MOST_GRAPHS = 32
"""There is one for each batch size, in training and in eval, with taps and without."""


class Compiler:
    def __init__(self, mode: str, graph_folder: str = "") -> None:
        self.backend = BACKENDS.get(mode)
        if self.backend:
            # PyTorch's bisector puts another in its place, which the evidence must then name.
            self.backend = os.environ.get("TORCH_BISECT_BACKEND") or self.backend
        if graph_folder:
            _log_graphs(Path(graph_folder))
        self._calls = 0
        if self.backend:
            from torch._dynamo import config as dynamo
            from torch._functorch import config as functorch
            from torch._inductor import config as inductor

            # A cached graph would hide a change to the compiler. Generated kernels stay cached,
            # under their source text.
            inductor.fx_graph_cache = False
            functorch.enable_autograd_cache = False
            dynamo.recompile_limit = _MOST_GRAPHS

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` returns `torch.compiler.is_compiling()`, the loss, and anything else."""
        compiled = function
        if self.backend:
            compiled = torch.compile(function, backend=self.backend, fullgraph=True, dynamic=False)

        def call(*arguments: Any) -> Any:
            traced, loss, *rest = compiled(*arguments)
            if self.backend:
                self._confirm(traced, loss)
            return loss, *rest

        return call

    def evidence(self) -> str:
        if not self.backend:
            return "eager"
        proof = f"{self._calls} calls of whole graphs compiled by {self.backend}"
        if self.backend != "inductor":
            return proof
        from torch._inductor import metrics

        lowers = os.environ.get("TORCH_BISECT_SUBSYSTEM") != "lowerings"
        if lowers and not metrics.generated_kernel_count:
            raise Refused("inductor generated no kernel: torch.compile fell back silently.")
        return f"{proof}, {metrics.generated_kernel_count} kernels generated"

    def _confirm(self, traced: bool, loss: torch.Tensor) -> None:
        if not traced or (loss.requires_grad and "Compiled" not in loss.grad_fn.name()):
            raise Refused(
                f"torch.compile fell back silently to eager instead of {self.backend}. "
                "Check TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE and suppress_errors."
            )
        self._calls += 1


def _log_graphs(folder: Path) -> None:
    """Dynamo's graphs, their forward and backward halves, and inductor's generated code."""
    # A logger exists once its module is imported.
    importlib.import_module("torch._inductor.compile_fx")
    artifacts = {"graph_code": "dynamo.txt", "aot_graphs": "aot.txt", "output_code": "inductor.txt"}
    torch._logging.set_logs(**dict.fromkeys(artifacts, True))
    for artifact, file in artifacts.items():
        handler = logging.FileHandler(folder / file, "w", "utf-8", delay=True)
        for name in [x for x in logging.root.manager.loggerDict if x.endswith(f".__{artifact}")]:
            logging.getLogger(name).handlers = [handler]
            logging.getLogger(name).propagate = False
