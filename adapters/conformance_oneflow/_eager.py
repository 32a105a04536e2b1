"""Training eagerly. The graph trainer shares the model, the passes and the state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conformance import Batch, Evaluation, Part, Refused, Setup, Taps, begin_phase
from conformance_oneflow._libraries import flow
from conformance_oneflow._model import make_model
from conformance_oneflow._optimizer import lacking, make_optimizer, make_scheduler

Results = dict[str, dict[str, Any]]

_STATE = {"velocity": "momentum_buf", "mean": "exp_avg", "square": "exp_avg_sq"}


def run_pass(
    model: Any, images: Any, labels: Any, training: bool, tapped: bool, parts: int = 1
) -> Results:
    """Forward, then backward or the accuracies. The same code runs in a graph's `build`."""
    seen = {}

    def tap(name: str, output: Any) -> Any:
        if tapped:
            seen[name] = output
            if training:
                output.retain_grad()
        return output

    logits = model(images, tap)
    loss = flow.nn.functional.cross_entropy(logits, labels)
    if training:
        (loss if parts == 1 else loss / parts).backward()
        gradients = {name: x.grad for name, x in seen.items() if x.grad is not None}
        return {"main": {"loss": loss}, "outputs": seen, "output_gradients": gradients}
    best = flow.topk(logits, min(5, logits.shape[1]), dim=1)[1]
    hits = (best == labels.unsqueeze(1)).to(flow.float32)
    top = {f"top{k}": hits[:, :k].sum(dim=1).mean() for k in (1, 5)}
    return {"main": {"loss": loss, "logits": logits, **top}, "outputs": seen}


class EagerTrainer:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._model = make_model(setup).to(setup.device)
        if setup.dtype == "float64":
            self._model.double()
        self._rank = 0
        if setup.ranks > 1:
            self._rank = _replicate(self._model, setup)
        self._tensors = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        self._optimizer = make_optimizer(setup, self._model)
        self._scheduler = make_scheduler(setup, self._optimizer)
        self._gradients: dict[str, Any] = {}

    def load(self, values: Mapping[str, NDArray[Any]], velocities: Mapping[str, Any]) -> None:
        with flow.no_grad():
            for name, value in values.items():
                self._tensors[name].copy_(self._tensor(np.asarray(value, self._setup.dtype)))
        self._load_state("velocity", velocities)

    def resume(self, count: int, state: Mapping[Part, Mapping[str, NDArray[Any]]]) -> None:
        for part, arrays in state.items():
            self._load_state(part, arrays)
        self._set_count(count)

    def read(self, name: str, part: Part = "value") -> NDArray[Any]:
        tensor = found = self._tensors[name]
        if part != "value":
            found = self._gradients.get(name) if part == "gradient" else self._state(name, part)
        return self._array(flow.zeros_like(tensor) if found is None else found)

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        return float(self._pass(batch.split(self._setup.ranks)[self._rank], True, taps)["loss"])

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        main = self._pass(batch, False, taps)
        return Evaluation(
            float(main["loss"]), main["logits"], float(main["top1"]), float(main["top5"])
        )

    def evidence(self) -> str:
        return "eager"

    def _pass(self, batch: Batch, training: bool, taps: Taps | None) -> dict[str, Any]:
        self._model.train(training)
        images, labels = (self._tensor(x) for x in batch)
        begin_phase("run")
        results = self._execute(images, labels, training, taps is not None)
        begin_phase("sync")
        if taps is not None:
            taps.outputs = self._arrays(results["outputs"])
            taps.gradients = self._arrays(results.get("output_gradients", {}))
        return self._arrays(results["main"])

    def _execute(self, images: Any, labels: Any, training: bool, tapped: bool) -> Results:
        if not training:
            with flow.no_grad():
                return run_pass(self._model, images, labels, training, tapped)
        self._optimizer.zero_grad()
        count = self._setup.accumulation
        parts = zip(images.chunk(count), labels.chunk(count), strict=True)
        passes = [run_pass(self._model, *part, training, tapped, count) for part in parts]
        self._update()
        return _joined(passes) if passes[1:] else passes[0]

    def _update(self) -> None:
        begin_phase("update")
        setup, parameters = self._setup, dict(self._model.named_parameters())
        self._gradients = {name: x.grad for name, x in parameters.items() if x.grad is not None}
        if setup.clip_norm or setup.clip_value:
            # Clipping works in place.
            self._gradients = {name: x.detach().clone() for name, x in self._gradients.items()}
        if setup.clip_norm:
            self._optimizer.clip_grad()
        if setup.clip_value:
            flow.nn.utils.clip_grad_value_(parameters.values(), setup.clip_value)
        self._optimizer.step()
        if self._scheduler:
            self._scheduler.step()

    def _load_state(self, part: Part, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in arrays.items():
            self._set_state(name, part, self._tensor(np.asarray(array, self._setup.dtype)))

    def _set_count(self, count: int) -> None:
        self._optimizer._state["step"] = count
        if self._scheduler:
            self._scheduler.last_step = count - 1
            self._scheduler.step()

    def _state(self, name: str, part: Part) -> Any:
        return self._optimizer._state[self._tensors[name]].get(_STATE[part])

    def _set_state(self, name: str, part: Part, value: Any) -> None:
        self._optimizer._state[self._tensors[name]][_STATE[part]] = value

    def _tensor(self, array: NDArray[Any]) -> Any:
        """With channels last, a convolution's weight has its input channels last too."""
        last = self._setup.channels_last and array.ndim == 4
        own = np.array(array.transpose(0, 2, 3, 1) if last else array, order="C")
        return flow.from_numpy(own).to(self._setup.device)

    def _array(self, tensor: Any) -> NDArray[Any]:
        array: NDArray[Any] = tensor.numpy()
        last = self._setup.channels_last and array.ndim == 4
        return array.transpose(0, 3, 1, 2) if last else array

    def _arrays(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return {name: self._array(tensor) for name, tensor in tensors.items()}


def _replicate(model: Any, setup: Setup) -> int:
    """DDP works through hooks on the model itself. Returns this process's rank."""
    if setup.dtype != "float32":
        raise lacking("has DDP only in float32")
    if (found := flow.env.get_world_size()) != setup.ranks:
        raise Refused(f"OneFlow counts {found} ranks, not {setup.ranks}. Check WORLD_SIZE.")
    flow.nn.parallel.DistributedDataParallel(model)
    return int(flow.env.get_rank())


def _joined(passes: list[Results]) -> Results:
    tapped = {
        kind: {name: flow.cat([x[kind][name] for x in passes]) for name in passes[0][kind]}
        for kind in ("outputs", "output_gradients")
    }
    return tapped | {"main": {"loss": flow.stack([x["main"]["loss"] for x in passes]).mean()}}
