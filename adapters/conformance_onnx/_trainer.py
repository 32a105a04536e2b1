"""ONNX Runtime's side of the adapter contract."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conformance import Batch, Evaluation, Part, Setup, Taps, begin_phase, resnet50_layers
from conformance_onnx import _graphs
from conformance_onnx._files import read_model
from conformance_onnx._nodes import own_nodes
from conformance_onnx._sessions import Arrays, Session


class OnnxTrainer:
    """Tapped graphs run with graph optimisations off, and the others with all of them on."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._layers = setup, resnet50_layers(setup.classes)
        self._nodes, self._origin = own_nodes(setup), []
        if path := setup.options.get("model"):
            model = read_model(Path(path))
            self._nodes, self._origin = model.nodes(setup), [model.summary]
        self._sessions: dict[str, Session] = {}
        self._stale = False
        """The eval session holds weights that have changed since."""
        self._state: dict[Part, Arrays] = {"value": {}, "gradient": {}, "velocity": {}}
        self._count = 0

    def load(self, values: Mapping[str, NDArray[Any]], velocities: Mapping[str, Any]) -> None:
        self._state["value"] |= {k: np.array(x, np.float32) for k, x in values.items()}
        self._state["velocity"] |= {k: np.array(x, np.float32) for k, x in velocities.items()}
        self._stale = True

    def resume(self, count: int, state: Mapping[Part, Mapping[str, NDArray[Any]]]) -> None:
        self._count = count
        self.load({}, state.get("velocity", {}))

    def read(self, name: str, part: Part = "value") -> NDArray[Any]:
        found = self._state[part].get(name)
        return np.zeros_like(self._state["value"][name]) if found is None else found

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        name = "train" if taps is None else "train-tapped"
        if name not in self._sessions:
            model = _graphs.gradients(self._nodes, self._setup, taps is not None)
            self._sessions[name] = Session(model, name, taps is None, self._setup)
        results = self._sessions[name].run(self._state["value"] | batch._asdict())
        self._stale = True
        for layer in self._layers:
            self._state["value"] |= {x: results[f"{x}_new"] for x in layer.buffers}
            self._state["gradient"] |= {x: results[f"{x}_grad"] for x in layer.parameters}
        if taps is None:
            self._update()
        else:
            taps.outputs = {x.name: results[x.name] for x in self._layers}
            taps.gradients = {x.name: results[f"{x.name}_tap"] for x in self._layers}
        return float(results["loss"])

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        values, sessions = self._state["value"], self._sessions
        if taps is None:
            if self._stale:
                model = _graphs.evaluation(self._nodes, self._setup, values)
                sessions["eval"], self._stale = Session(model, "eval", True, self._setup), False
            results = sessions["eval"].run(batch._asdict())
        else:
            if (name := "eval-tapped") not in sessions:
                model = _graphs.evaluation(self._nodes, self._setup, None)
                sessions[name] = Session(model, name, False, self._setup)
            results = sessions[name].run(values | batch._asdict())
            taps.outputs = {x.name: results[x.name] for x in self._layers}
        hits = np.argsort(-results["fc"])[:, :5] == batch.labels[:, None]
        top1, top5 = (float(hits[:, :k].any(axis=1).mean()) for k in (1, 5))
        return Evaluation(float(results["loss"]), results["fc"], top1, top5)

    def evidence(self) -> str:
        return "; ".join([*(x.summary for x in self._sessions.values()), *self._origin])

    def _update(self) -> None:
        begin_phase("update")
        setup, state = self._setup, self._state
        if "update" not in self._sessions:
            self._sessions["update"] = Session(_graphs.update(setup), "update", False, setup)
        settings = {
            "rate": setup.rate(self._count),
            "momentum": setup.momentum,
            "decay": setup.weight_decay,
            "undamped": 1 - setup.dampening * bool(self._count and setup.momentum),
        }
        scalars = {name: np.array(x, np.float32) for name, x in settings.items()}
        for name, gradient in state["gradient"].items():
            given = {"weight": state["value"][name], "velocity": self.read(name, "velocity")}
            # Flat, because broadcasting a scalar is slow where the last axes are short.
            flat = {k: x.ravel() for k, x in (given | {"gradient": gradient}).items()}
            new = self._sessions["update"].run(scalars | flat)
            state["value"][name] = new["weight_new"].reshape(gradient.shape)
            state["velocity"][name] = new["velocity_new"].reshape(gradient.shape)
        self._count += 1
