"""Training a dygraph model: eagerly, or with its forward and backward under `to_static`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from conformance import Batch, Evaluation, Part, Setup, Taps, TokenBatch, begin_phase, model_layers
from conformance_paddle import _internals
from conformance_paddle._model import (
    Layouts,
    from_own_layout,
    fused_kernels,
    loss_and_accuracy,
    make_model,
    named_tensors,
    own_arrays,
    split_inputs,
)
from conformance_paddle._optimizer import Optimizer
from conformance_paddle._precision import Precision, widened
from conformance_paddle._replica import Replica
from conformance_paddle._taps import Tapper, Tensors
from conformance_paddle._to_static import StaticLayer


class _Pass(paddle.nn.Layer):
    """The model with its loss and accuracies: the unit that `to_static` converts."""

    def __init__(self, model: Any, tapper: Tapper) -> None:
        super().__init__()
        self.model = model
        self.run_tapped = paddle.jit.not_to_static(lambda *arguments: tapper.run(*arguments))

    def forward(self, inputs: list[Any], labels: Any, counted: Any, probes: Tensors | None) -> Any:
        if probes is None:
            logits = self.model(*inputs)
            seen = {}
        else:
            logits, seen = self.run_tapped(inputs, probes)
        loss, top = loss_and_accuracy(logits, labels, counted, self.training)
        return paddle.in_dynamic_mode(), (loss, logits, top, seen)


class DygraphTrainer:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._precision = Precision(setup)
        self._model = make_model(setup)
        self._layouts = Layouts(setup)
        first = next(x for x in model_layers(setup) if x.kind in ("conv", "linear", "addmm"))
        self._precision.watch(dict(self._model.named_sublayers())[first.name])
        self._tensors = named_tensors(self._model)
        self._optimizer = Optimizer(setup, self._model)
        self._clips_in_place = setup.clip_norm is not None
        self._unclipped: Tensors = {}
        self._tapper = Tapper(self._model)
        self._pass = _Pass(self._model, self._tapper)
        self._static = None
        if setup.mode != "dynamic":
            self._static = StaticLayer(self._pass, setup.mode, setup.graph_folder)
        self._forward = self._static or self._pass
        self._replica = Replica(self._model, self._forward, setup)

    def load(self, values: Mapping[str, NDArray[Any]], velocities: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._set(name, "value", value)
        for name, value in velocities.items():
            self._set(name, "velocity", value)

    def resume(self, count: int, state: Mapping[Part, Mapping[str, NDArray[Any]]]) -> None:
        for name, part, value in self._optimizer.resume(count, state):
            self._set(name, part, value)

    def read(self, name: str, part: Part = "value") -> NDArray[Any]:
        found = self._find(name, part)
        found = paddle.zeros_like(self._tensors[name]) if found is None else found
        return self._layouts.convert(name, found.numpy())

    def train_step(self, batch: Batch | TokenBatch, taps: Taps | None = None) -> float:
        parts = batch.split(self._setup.ranks)[self._replica.rank].split(self._setup.accumulation)
        self._unclipped = {}
        self._optimizer.own.clear_grad(set_to_zero=False)
        losses, outputs, gradients = [], [], []
        for part in parts:
            inputs, *targets = self._inputs(part, batch)
            begin_phase("run")
            with self._replica.averaging(part is parts[-1]):
                with self._precision.autocast():
                    probes = None if taps is None else self._probes(inputs)
                    self._pass.train()
                    _, (loss, logits, _, seen) = self._replica.forward(inputs, *targets, probes)
                self._precision.confirm(logits)
                self._precision.scale(loss / len(parts) if parts[1:] else loss).backward()
            losses.append(float(loss))
            outputs.append(seen)
            gradients.append({k: x.grad for k, x in (probes or {}).items() if x.grad is not None})
        if taps is not None:
            taps.outputs = self._joined(outputs)
            taps.gradients = self._joined(gradients, self.loss_scale())
        if taps is None or not self._static:
            self._update()
        else:
            self._precision.rehearse(self._model.parameters())
        return sum(losses) / len(parts)

    def loss_scale(self) -> float:
        return self._precision.loss_scale()

    def read_scaler(self) -> tuple[float, int] | None:
        scaler = self._precision.scaler
        return (self.loss_scale(), _internals.good_steps(scaler)) if scaler else None

    def load_scaler(self, scale: float, steps: int) -> None:
        if scaler := self._precision.scaler:
            # `load_state_dict` would change the scale's shape.
            _internals.set_scale(
                scaler, paddle.full_like(_internals.scale_of(scaler), scale), steps
            )

    def evaluate(self, batch: Batch | TokenBatch, taps: Taps | None = None) -> Evaluation:
        given = self._inputs(batch, batch)
        begin_phase("run")
        self._pass.eval()
        with paddle.no_grad(), self._precision.autocast():
            probes: Tensors | None = None if taps is None else {}
            _, (loss, logits, top, seen) = self._forward(*given, probes)
        self._precision.confirm(logits)
        if taps is not None:
            taps.outputs = self._joined([seen])
        return Evaluation(float(loss), widened(logits).numpy(), float(top[0]), float(top[1]))

    def evidence(self) -> str:
        if self._static:
            return self._static.evidence() + fused_kernels(self._setup, self._static.operators)
        return "eager" + fused_kernels(self._setup, self._eager_operators())

    def _eager_operators(self) -> list[str]:
        """Paddle counts them only on request, so the last inputs of a language model run again."""
        if not self._setup.config:
            return []
        paddle.set_flags({"FLAGS_low_precision_op_list": 3})
        with paddle.no_grad(), self._precision.autocast():
            self._model(*self._last_inputs)
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
        return list(paddle.base.core.get_low_precision_op_list())

    def _inputs(self, part: Batch | TokenBatch, whole: Batch | TokenBatch) -> tuple[Any, ...]:
        arrays = own_arrays(part, whole, self._setup)
        given = split_inputs({name: paddle.to_tensor(x) for name, x in arrays.items()})
        self._last_inputs = given[0]
        return given

    def _joined(self, parts: list[Tensors], scale: float = 1.0) -> dict[str, NDArray[Any]]:
        def join(name: str) -> NDArray[Any]:
            whole = widened(
                paddle.concat([x[name] for x in parts]) if parts[1:] else parts[0][name]
            )
            # It needs a name: `get_tensor()` does not keep it alive.
            whole = whole if scale == 1 else whole / scale
            # Unlike `numpy()`, this makes no copy on a CPU, and the taps are most of the memory.
            return np.asarray(whole.get_tensor())

        return from_own_layout({name: join(name) for name in parts[0]}, self._setup)

    def _update(self) -> None:
        begin_phase("update")
        self._precision.unscale(self._optimizer.own)
        if self._clips_in_place:
            tensors = self._tensors.items()
            self._unclipped = {k: x.grad.detach().clone() for k, x in tensors if x.grad is not None}
        if self._precision.step(self._optimizer.own):
            self._optimizer.count_step()

    def _find(self, name: str, part: str) -> Any:
        tensor = self._tensors[name]
        if part == "gradient":
            return self._unclipped.get(name, tensor.grad)
        return tensor if part == "value" else self._optimizer.state(tensor, part)

    def _set(self, name: str, part: str, value: NDArray[Any]) -> None:
        self._find(name, part).set_value(
            np.ascontiguousarray(self._layouts.convert(name, value), self._setup.dtype)
        )

    def _probes(self, inputs: list[Any]) -> Tensors:
        self._pass.eval()
        with paddle.no_grad():
            probes = {k: paddle.zeros_like(x) for k, x in self._tapper.run(inputs, {})[1].items()}
        for probe in probes.values():
            probe.stop_gradient = False
        return probes
