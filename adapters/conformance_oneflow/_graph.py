"""Training as an `nn.Graph`, with the optimizer inside."""

import gc
from pathlib import Path
from typing import Any

from conformance import Part, Refused, Setup, Unavailable
from conformance_oneflow import _internals
from conformance_oneflow._eager import EagerTrainer, Results, run_pass
from conformance_oneflow._libraries import flow
from conformance_oneflow._model import nn
from conformance_oneflow._optimizer import lacking

_STATE = {"velocity": "momentum", "mean": "m", "square": "v"}
_COUNT = "System-Train-TrainStep"


class _Graph(nn.Graph):
    def __init__(self, model: Any, optimizer: Any, tapped: bool, scheduler: Any = None) -> None:
        super().__init__()
        self.model = model
        self.config.set_outputs_buffer_size(1)
        self.trains, self.tapped = optimizer is not None, tapped
        # Gradients land on the module's own parameters, not on the graph's proxies for them.
        self.own_parameters = model.named_parameters
        if self.trains:
            self.add_optimizer(optimizer, lr_sch=scheduler)

    def build(self, *inputs: Any) -> Results:
        results = run_pass(self.model, list(inputs), self.trains, self.tapped)
        if not results["main"]["loss"].is_lazy:
            raise Refused("nn.Graph fell back silently to eager.")
        if self.trains:
            results["gradients"] = {name: x.grad for name, x in self.own_parameters()}
        return results


class GraphTrainer(EagerTrainer):
    """A graph takes one batch size, so each size has graphs of its own."""

    def __init__(self, setup: Setup) -> None:
        if setup.clip_value:
            raise lacking("clips only by norm in a graph")
        if setup.ranks * setup.accumulation > 1:
            raise Unavailable("DDP and accumulation are for eager modules. Use oneflow_dynamic.")
        super().__init__(setup)
        self._graphs: dict[tuple[bool, bool, int], _Graph] = {}
        self._updating: _Graph | None = None
        """The graph that made the last update."""
        self._variables: dict[str, Any] = {}
        """The optimizer's state, which that graph keeps."""
        self._failure: Exception | None = None
        """Once a graph's plan has failed, OneFlow aborts at the next one."""

    def evidence(self) -> str:
        compiled = [graph for graph in self._graphs.values() if _internals.is_compiled(graph)]
        sizes = ", ".join(str(len(_internals.plan_of(graph).net.op)) for graph in compiled)
        return f"graphs of {sizes} operators{self._fused_kernels()}"

    def _execute(self, parts: list[list[Any]], training: bool, tapped: bool) -> Results:
        if self._failure:
            raise self._failure
        graph = self._graph(training, tapped, size := parts[0][0].shape[0])
        if new := not _internals.is_compiled(graph):
            # Another graph's gradients would be added to this one's.
            self._model.zero_grad(set_to_none=True)
        takes_over = training and not tapped and graph is not self._updating
        if takes_over:
            self._hand_over(graph)
        try:
            results: Results = graph(*parts[0])
        except RuntimeError as error:
            if self._setup.dtype != "float64" or "kDouble" not in str(error):
                raise
            self._failure = lacking("cannot build a float64 training graph")
            raise self._failure from None
        if not _internals.is_compiled(graph):
            raise Refused("nn.Graph fell back silently: the graph was never compiled.")
        if new and self._setup.graph_folder:
            name = f"{'train' if training else 'eval'}{'-tapped' * tapped}-{size}.prototxt"
            Path(self._setup.graph_folder, name).write_text(str(_internals.plan_of(graph)), "utf-8")
        if takes_over:
            self._updating, self._variables = graph, _optimizer_variables(graph)
            self._confirm_implementation(graph)
        self._gradients = results.get("gradients", self._gradients)
        return results

    def _graph(self, training: bool, tapped: bool, size: int) -> _Graph:
        key = training, tapped, size
        if key in self._graphs:
            return self._graphs[key]
        # A tapped graph holds every activation several times over, and a short run is done with
        # the training ones by now. This happens only once, since each dropped graph leaks.
        if tapped and not training and not any(x[:2] == key[:2] for x in self._graphs):
            self._graphs = {x: graph for x, graph in self._graphs.items() if not x[1]}
            self._model.zero_grad(set_to_none=True)
            gc.collect()
        if training and not tapped:
            graph = _Graph(self._model, self._optimizer, False, self._scheduler)
            if (implementation := self._setup.implementation) != "default":
                graph.config.allow_fuse_model_update_ops(implementation == "fused")
                graph.config.enable_multi_tensor_update(implementation == "multi_tensor")
        else:
            # A graph runs backward only with an optimizer: a rehearsal's stands still.
            idle = flow.optim.SGD(self._model.parameters(), lr=0.0) if training else None
            graph = _Graph(self._model, idle, tapped)
        self._graphs[key] = graph
        return graph

    def _hand_over(self, graph: _Graph) -> None:
        """Graphs share the model's tensors, but each has an optimizer's state of its own."""
        if _internals.is_compiled(graph):
            for name, variable in _optimizer_variables(graph).items():
                variable.copy_(self._variables[name])
            _internals.native().eager.Sync()
        elif self._variables:
            _internals.native().eager.Sync()
            graph.load_state_dict({name: x.clone() for name, x in self._variables.items()})

    def _confirm_implementation(self, graph: _Graph) -> None:
        setup, operators = self._setup, _internals.plan_of(graph).net.op
        kinds = {operator.user_conf.op_type_name for operator in operators}
        if setup.implementation == "multi_tensor" and not any("multi_tensor" in x for x in kinds):
            raise lacking(f"has no multi-tensor form of this update in a graph on {setup.device}")
        if setup.implementation == "fused":
            updates = [
                x.user_conf for x in operators if x.user_conf.op_type_name.endswith("_update")
            ]
            if not any(x.attr["l2"].at_float or "scale_by_tensor" in x.input for x in updates):
                raise lacking("fuses only L2 decay and clipping into an update, and fused neither")

    def _set_count(self, count: int) -> None:
        self._variables[_COUNT] = flow.tensor([count], dtype=flow.int64)

    def _state(self, name: str, part: Part) -> Any:
        return self._variables.get(_variable(name, part))

    def _set_state(self, name: str, part: Part, value: Any) -> None:
        if self._updating is None:
            self._variables[_variable(name, part)] = value
        elif (kept := self._state(name, part)) is not None:
            kept.copy_(value)


def _optimizer_variables(graph: _Graph) -> dict[str, Any]:
    """The optimizer's own state_dict() holds none of these."""
    return {name: x for name, x in graph.state_dict().items() if name != "model"}


def _variable(name: str, part: Part) -> str:
    return f"model.{name}-{_STATE[part]}"
