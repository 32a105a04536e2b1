"""PyTorch's side of the adapter contract."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from conformance import Batch, Evaluation, Part, Setup, Taps, TokenBatch, begin_phase
from conformance_torch._device import environment, select
from conformance_torch._model import fused_kernels, loss_and_accuracy, make_model
from conformance_torch._modes import Compiler
from conformance_torch._optimizer import Optimizer
from conformance_torch._precision import Precision
from conformance_torch._profiler import peak_memory, profile, synchronise
from conformance_torch._replica import Replica
from conformance_torch._taps import Tapper, Tensors
from conformance_torch._user_model import open_model

__all__ = ["build", "environment", "open_model", "peak_memory", "preload", "profile", "synchronise"]


def preload() -> bool:
    """torchvision imports Dynamo too, as any optimizer would."""
    environment("dynamic", "cpu")
    return True


def build(setup: Setup) -> "TorchTrainer":
    torch.set_num_threads(setup.threads)
    return TorchTrainer(setup)


class TorchTrainer:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._device = setup, select(setup.device, setup.repeatable)
        self._precision = Precision(setup.precision, self._device)
        self._layout = torch.channels_last if setup.channels_last else torch.preserve_format
        model = make_model(setup)
        self._model = model.to(
            self._device, getattr(torch, setup.dtype), memory_format=self._layout
        )
        self._tensors = self._model.state_dict(keep_vars=True)
        self._optimizer = Optimizer(setup, dict(model.named_parameters()), self._precision.scaler)
        self._tapper = Tapper(self._model)
        self._compiler = Compiler(setup.mode, setup.graph_folder)
        self._forward = self._compiler.compile(self._loss_and_accuracy)
        self._replica = Replica(model, self._forward, setup.ranks, self._device)

    def load(self, values: Mapping[str, NDArray[Any]], velocities: Mapping[str, Any]) -> None:
        with torch.no_grad():
            for name, value in values.items():
                self._tensors[name].copy_(torch.from_numpy(value))
        self._optimizer.load("velocity", velocities)

    def resume(self, count: int, state: Mapping[Part, Mapping[str, NDArray[Any]]]) -> None:
        for part, arrays in state.items():
            self._optimizer.load(part, arrays)
        self._optimizer.set_count(count)

    def read(self, name: str, part: Part = "value") -> NDArray[Any]:
        tensor = found = self._tensors[name]
        if part != "value":
            found = tensor.grad if part == "gradient" else self._optimizer.state(name, part)
        return _numpy(torch.zeros_like(tensor) if found is None else found)

    def train_step(self, batch: Batch | TokenBatch, taps: Taps | None = None) -> float:
        parts = batch.split(self._setup.ranks)[self._replica.rank].split(self._setup.accumulation)
        self._optimizer.clear_gradients()
        losses, outputs, gradients = [], [], []
        for part in parts:
            inputs, *targets = self._inputs(part, batch)
            begin_phase("run")
            with self._replica.averaging(part is parts[-1]):
                with self._precision.autocast():
                    probes = None if taps is None else self._tapper.probes(inputs)
                    self._model.train()
                    loss, logits, _, seen = self._replica.forward(inputs, *targets, probes)
                self._precision.confirm(logits)
                self._precision.scaler.scale(loss / len(parts)).backward()
            losses.append(float(loss.detach()))
            outputs.append(seen)
            gradients.append({k: x.grad for k, x in (probes or {}).items() if x.grad is not None})
        if taps is not None:
            taps.outputs, taps.gradients = _joined(outputs), _joined(gradients, self.loss_scale())
        if taps is None or not self._compiler.backend:
            begin_phase("update")
            self._optimizer.step()
        else:
            self._optimizer.rehearse()
        return sum(losses) / len(parts)

    def loss_scale(self) -> float:
        return float(self._precision.scaler.get_scale())

    def read_scaler(self) -> tuple[float, int] | None:
        state = self._precision.scaler.state_dict()
        return (state["scale"], state["_growth_tracker"]) if state else None

    def load_scaler(self, scale: float, steps: int) -> None:
        scaler = self._precision.scaler
        scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": steps})

    def evaluate(self, batch: Batch | TokenBatch, taps: Taps | None = None) -> Evaluation:
        given = self._inputs(batch, batch)
        begin_phase("run")
        self._model.eval()
        with torch.no_grad(), self._precision.autocast():
            loss, logits, top, seen = self._forward(*given, None if taps is None else {})
        self._precision.confirm(logits)
        if taps is not None:
            taps.outputs = _joined([seen])
        return Evaluation(float(loss), _numpy(logits), float(top[0]), float(top[1]))

    def evidence(self) -> str:
        proof = self._compiler.evidence()
        if not self._setup.config:
            return proof
        with self._precision.autocast():
            kernels = ", ".join(fused_kernels(self._model, self._last_inputs)) or "none"
        return (
            f"{proof}; fused kernels{' before compiling' * bool(self._compiler.backend)}: {kernels}"
        )

    def _inputs(self, part: Batch | TokenBatch, whole: Batch | TokenBatch) -> tuple[Any, ...]:
        """The model's inputs, the labels, and for text this part's share of those that count."""
        *inputs, labels = (torch.from_numpy(x).to(self._device) for x in part)
        if isinstance(part, Batch):
            return (inputs[0].to(memory_format=self._layout),), labels, None
        share = whole.counted * len(labels) / len(whole.labels)
        dtype, self._last_inputs = getattr(torch, self._setup.dtype), tuple(inputs)
        return self._last_inputs, labels, torch.tensor(share, dtype=dtype, device=self._device)

    def _loss_and_accuracy(
        self, inputs: tuple[Any, ...], labels: torch.Tensor, counted: Any, probes: Tensors | None
    ) -> tuple[Any, ...]:
        tapped = probes is not None
        logits, seen = (
            self._tapper.run(inputs, probes or {}) if tapped else (self._model(*inputs), {})
        )
        loss, top = loss_and_accuracy(logits, labels, counted, self._model.training)
        return torch.compiler.is_compiling(), loss, logits, top, seen


def _numpy(tensor: torch.Tensor) -> NDArray[Any]:
    wide = tensor.float() if tensor.element_size() < 4 else tensor
    array: NDArray[Any] = wide.detach().cpu().numpy()
    return array


def _joined(parts: list[Tensors], scale: float = 1.0) -> dict[str, NDArray[Any]]:
    def join(name: str) -> NDArray[Any]:
        whole = _numpy(torch.cat([x[name] for x in parts]) if parts[1:] else parts[0][name])
        return whole if scale == 1 else whole / scale

    return {name: join(name) for name in parts[0]}
