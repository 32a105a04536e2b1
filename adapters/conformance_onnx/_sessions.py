"""Opening sessions with graph optimisations off or on, and proving that they were applied."""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from conformance import Refused, Setup

Arrays = dict[str, NDArray[Any]]


class Session:
    def __init__(self, model: Any, name: str, optimised: bool, setup: Setup) -> None:
        levels, options = onnxruntime.GraphOptimizationLevel, onnxruntime.SessionOptions()
        options.intra_op_num_threads = setup.threads
        options.graph_optimization_level = (
            levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
        )
        self.summary = f"{name}: {len(model.graph.node)} nodes"
        if setup.graph_folder:
            onnx.save(model, Path(setup.graph_folder, f"{name}.onnx"))
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            path = Path(setup.graph_folder or scratch, f"{name}-optimised.onnx")
            if optimised:
                options.optimized_model_filepath = str(path)
            self._own = onnxruntime.InferenceSession(model.SerializeToString(), options)
            kinds = [node.op_type for node in onnx.load(path).graph.node] if optimised else []
        if optimised:
            self.summary += f", {len(kinds)} when optimised"
        if "BatchNormalization" in kinds:
            raise Refused("graph optimisations were not applied: a batch norm is left unfused.")

    def run(self, given: Arrays) -> Arrays:
        names = (output.name for output in self._own.get_outputs())
        return dict(zip(names, self._own.run(None, given), strict=True))
