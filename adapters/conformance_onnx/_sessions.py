"""Opening sessions with graph optimisations off or on, and proving that they were applied."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from conformance import Refused, Setup
from conformance_onnx._profiler import Profiled

Arrays = dict[str, NDArray[Any]]


class Session:
    def __init__(self, model: Any, name: str, optimised: bool, setup: Setup) -> None:
        levels = onnxruntime.GraphOptimizationLevel
        level = levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
        start = partial(_start, model, setup.threads, level)
        self.summary = f"{name}: {len(model.graph.node)} nodes"
        if setup.graph_folder:
            onnx.save(model, Path(setup.graph_folder, f"{name}.onnx"))
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            path = Path(setup.graph_folder or scratch, f"{name}-optimised.onnx")
            self._own = Profiled(start(saved_as=str(path) if optimised else ""), start)
            kinds = [node.op_type for node in onnx.load(path).graph.node] if optimised else []
        if optimised:
            self.summary += f", {len(kinds)} when optimised"
        if "BatchNormalization" in kinds:
            raise Refused("graph optimisations were not applied: a batch norm is left unfused.")

    def run(self, given: Arrays) -> Arrays:
        session = self._own.current
        names = (output.name for output in session.get_outputs())
        return dict(zip(names, session.run(None, given), strict=True))


def _start(model: Any, threads: int, level: Any, profile: str = "", saved_as: str = "") -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = threads, level
    options.optimized_model_filepath = saved_as
    options.enable_profiling, options.profile_file_prefix = bool(profile), profile
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
