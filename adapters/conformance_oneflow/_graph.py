"""Training as an `nn.Graph`, with the optimizer inside."""

import gc
from typing import Any

from conformance import Refused, Setup, Unavailable
from conformance_oneflow._eager import EagerTrainer, Results, run_pass
from conformance_oneflow._libraries import flow
from conformance_oneflow._model import nn


class _Graph(nn.Graph):
    def __init__(self, model: Any, optimizer: Any, tapped: bool) -> None:
        super().__init__()
        self.model = model
        self.config.set_outputs_buffer_size(1)
        self.trains, self.tapped = optimizer is not None, tapped
        # Gradients land on the module's own parameters, not on the graph's proxies for them.
        self.own_parameters = model.named_parameters
        if self.trains:
            self.add_optimizer(optimizer)

    def build(self, images: Any, labels: Any) -> Results:
        results = run_pass(self.model, images, labels, self.trains, self.tapped)
        if not results["main"]["loss"].is_lazy:
            raise Refused("nn.Graph fell back silently to eager.")
        if self.trains:
            results["gradients"] = {name: x.grad for name, x in self.own_parameters()}
        return results


class GraphTrainer(EagerTrainer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._training = _Graph(self._model, self._optimizer, tapped=False)
        self._graphs = {(True, False): self._training}
        self._gradients: dict[str, Any] = {}
        self._velocities: dict[str, Any] = {}

    def evidence(self) -> str:
        compiled = [graph for graph in self._graphs.values() if graph._is_compiled]
        sizes = ", ".join(str(len(graph._full_graph_proto.net.op)) for graph in compiled)
        return f"graphs of {sizes} operators"

    def _execute(self, images: Any, labels: Any, training: bool, tapped: bool) -> Results:
        graph = self._graph(training, tapped)
        first = not graph._is_compiled
        if first:
            # Another graph's gradients would be added to this one's.
            self._model.zero_grad(set_to_none=True)
        if first and graph is self._training and self._velocities:
            graph.load_state_dict({_variable(k): v for k, v in self._velocities.items()})
        try:
            results: Results = graph(images, labels)
        except RuntimeError as error:
            if self._setup.dtype != "float64" or "kDouble" not in str(error):
                raise
            raise Unavailable(
                f"OneFlow {flow.__version__} cannot build a float64 training graph."
            ) from None
        if not graph._is_compiled:
            raise Refused("nn.Graph fell back silently: the graph was never compiled.")
        if first and graph is self._training:
            # The optimizer's own state_dict() holds none of these.
            state = graph.state_dict()
            self._velocities = {name: state.get(_variable(name)) for name in results["gradients"]}
        self._gradients = results.get("gradients", self._gradients)
        return results

    def _graph(self, training: bool, tapped: bool) -> _Graph:
        if (training, tapped) not in self._graphs:
            # A tapped graph holds every activation several times over, so only one is kept.
            if tapped and (not training, True) in self._graphs:
                del self._graphs[not training, True]
                self._model.zero_grad(set_to_none=True)
                gc.collect()
            # A graph runs backward only with an optimizer: a rehearsal's stands still.
            idle = flow.optim.SGD(self._model.parameters(), lr=0.0) if training else None
            self._graphs[training, tapped] = _Graph(self._model, idle, tapped)
        return self._graphs[training, tapped]

    def _gradient(self, name: str) -> Any:
        return self._gradients.get(name)

    def _velocity(self, name: str) -> Any:
        return self._velocities.get(name)

    def _set_velocity(self, name: str, velocity: Any) -> None:
        if not self._training._is_compiled:
            self._velocities[name] = velocity
        elif self._velocities[name] is not None:
            self._velocities[name].copy_(velocity)


def _variable(name: str) -> str:
    return f"model.{name}-momentum"
