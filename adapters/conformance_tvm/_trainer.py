"""TVM's side of the adapter contract."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

from conformance import Batch, Environment, Evaluation, Part, Setup, Taps, Unavailable
from conformance_tvm import _graphs
from conformance_tvm._compiler import Compiler, host_processor
from conformance_tvm._graphs import IMAGES, LABELS, LOGITS, LOSS, Graph, Key
from conformance_tvm._optimizer import Optimizer
from conformance_tvm._profiler import profile

__all__ = ["build", "environment", "profile"]


def environment(mode: str, device: str) -> Environment:
    if device != "cpu":
        raise Unavailable("the TVM adapter compiles only for the CPU. Use --device cpu.")
    if not tvm.runtime.enabled("llvm"):
        raise Unavailable(f"TVM {tvm.__version__} was built without LLVM.")
    versions = {"tvm": tvm.__version__, "llvm": str(tvm.target.codegen.llvm_version_major())}
    return Environment(versions=versions, platform={"mcpu": host_processor()})


def build(setup: Setup) -> "TvmTrainer":
    os.environ |= {"TVM_NUM_THREADS": str(setup.threads), "TVM_BIND_THREADS": "0"}
    return TvmTrainer(setup)


class TvmTrainer:
    """Graphs are pure functions, so all state is here. Each batch size has graphs of its own."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._optimizer, self._compiler = setup, Optimizer(setup), Compiler(setup)
        self._compiled: dict[str, tuple[Graph, Any]] = {}
        self._state: dict[Key, Any] = {}
        self.resume(0, {})

    def load(self, values: Mapping[str, NDArray[Any]], velocities: Mapping[str, Any]) -> None:
        self._set("value", values)
        self._set("velocity", velocities)

    def resume(self, count: int, state: Mapping[Part, Mapping[str, NDArray[Any]]]) -> None:
        self._state |= {k: tvm.runtime.tensor(x) for k, x in self._optimizer.scalars(count).items()}
        for part, arrays in state.items():
            self._set(part, arrays)

    def read(self, name: str, part: Part = "value") -> NDArray[Any]:
        if (part, name) not in self._state:
            return np.zeros_like(np.from_dlpack(self._state["value", name]))
        return np.from_dlpack(self._state[part, name])

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        return float(self._run(True, batch, taps)[LOSS])

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        results = self._run(False, batch, taps)
        hits = np.argsort(-results[LOGITS])[:, :5] == batch.labels[:, None]
        top1, top5 = (float(hits[:, :k].any(axis=1).mean()) for k in (1, 5))
        return Evaluation(float(results[LOSS]), results[LOGITS], top1, top5)

    def evidence(self) -> str:
        return self._compiler.evidence()

    def _set(self, part: str, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in arrays.items():
            self._state[part, name] = tvm.runtime.tensor(np.asarray(array, self._setup.dtype))

    def _run(self, training: bool, batch: Batch, taps: Taps | None) -> dict[Key, NDArray[Any]]:
        graph, function = self._graph(training, taps is not None, len(batch.labels))
        given = self._state | {IMAGES: tvm.runtime.tensor(batch.images)}
        given[LABELS] = tvm.runtime.tensor(batch.labels)
        arguments = (
            given[key] if key in given else _zeros(x.ty) for key, x in graph.inputs.items()
        )
        passing = {}
        for key, tensor in zip(graph.outputs, function(*arguments), strict=True):
            if key[0] in ("result", "output", "output gradient"):
                passing[key] = np.from_dlpack(tensor)
            else:
                self._state[key] = tensor
        if taps is not None:
            taps.outputs, taps.gradients = (
                {name: x for (kind, name), x in passing.items() if kind == wanted}
                for wanted in ("output", "output gradient")
            )
        return passing

    def _graph(self, training: bool, tapped: bool, size: int) -> tuple[Graph, Any]:
        name = f"{'train' if training else 'eval'}{'-tapped' * tapped}-{size}"
        if name not in self._compiled:
            if training:
                graph = _graphs.training(self._setup, size, None if tapped else self._optimizer)
            else:
                graph = _graphs.evaluation(self._setup, size, tapped)
            self._compiled[name] = graph, self._compiler.compile(graph.module, name)
        return self._compiled[name]


def _zeros(kind: Any) -> Any:
    """A probe, or the optimizer's state before its first step."""
    return tvm.runtime.tensor(np.zeros([int(x) for x in kind.shape], kind.dtype.dtype))
