"""PyTorch's side of the adapter contract."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from conformance import Batch, Evaluation, Part, Setup, Taps
from conformance_torch._device import environment, select
from conformance_torch._modes import Compiler
from conformance_torch._optimizer import Optimizer
from conformance_torch._taps import Tapper, Tensors
from conformance_torch._user_model import open_model

__all__ = ["build", "environment", "open_model"]


def build(setup: Setup) -> "TorchTrainer":
    torch.set_num_threads(setup.threads)
    return TorchTrainer(setup)


class TorchTrainer:
    def __init__(self, setup: Setup) -> None:
        import torchvision

        self._device = select(setup.device)
        norm = partial(torch.nn.BatchNorm2d, eps=setup.bn_eps, momentum=setup.bn_momentum)
        model = torchvision.models.resnet50(num_classes=setup.classes, norm_layer=norm)
        self._model = model.to(self._device, getattr(torch, setup.dtype))
        self._tensors = self._model.state_dict(keep_vars=True)
        self._criterion = torch.nn.CrossEntropyLoss()
        self._optimizer = Optimizer(setup, dict(self._model.named_parameters()))
        self._tapper = Tapper(self._model)
        self._compiler = Compiler(setup.mode, setup.graph_folder)
        self._forward = self._compiler.compile(self._loss_and_accuracy)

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

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        images, labels = (torch.from_numpy(x).to(self._device) for x in batch)
        probes = None if taps is None else self._tapper.probes(images)
        self._model.train()
        self._optimizer.clear_gradients()
        loss, _, _, seen = self._forward(images, labels, probes)
        loss.backward()
        if taps is not None and probes is not None:
            taps.outputs = {name: _numpy(x) for name, x in seen.items()}
            taps.gradients = {k: _numpy(x.grad) for k, x in probes.items() if x.grad is not None}
        if taps is None or not self._compiler.backend:
            self._optimizer.step()
        return float(loss.detach())

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        images, labels = (torch.from_numpy(x).to(self._device) for x in batch)
        self._model.eval()
        with torch.no_grad():
            loss, logits, top, seen = self._forward(images, labels, None if taps is None else {})
        if taps is not None:
            taps.outputs = {name: _numpy(x) for name, x in seen.items()}
        return Evaluation(float(loss), _numpy(logits), float(top[0]), float(top[1]))

    def evidence(self) -> str:
        return self._compiler.evidence()

    def _loss_and_accuracy(
        self, images: torch.Tensor, labels: torch.Tensor, probes: Tensors | None
    ) -> tuple[Any, ...]:
        tapped = probes is not None
        logits, seen = (
            self._tapper.run(images, probes or {}) if tapped else (self._model(images), {})
        )
        top = []
        if not self._model.training:
            hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
            top = [hits[:, :k].any(dim=1).float().mean() for k in (1, 5)]
        return torch.compiler.is_compiling(), self._criterion(logits, labels), logits, top, seen


def _numpy(tensor: torch.Tensor) -> NDArray[Any]:
    array: NDArray[Any] = tensor.detach().cpu().numpy()
    return array
