"""Training eagerly. The graph trainer shares the model, the passes and the state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conformance import Batch, Evaluation, Part, Refused, Setup, Taps, TokenBatch, begin_phase
from conformance_oneflow import _internals
from conformance_oneflow._libraries import flow
from conformance_oneflow._model import make_model
from conformance_oneflow._ops_transformer import next_token_loss
from conformance_oneflow._optimizer import lacking, make_optimizer, make_scheduler

Results = dict[str, dict[str, Any]]

_STATE = {"velocity": "momentum_buf", "mean": "exp_avg", "square": "exp_avg_sq"}


def run_pass(
    model: Any, inputs: list[Any], training: bool, tapped: bool, parts: int = 1
) -> Results:
    """Forward, then backward or the accuracies. The same code runs in a graph's `build`.

    `inputs` are a batch's fields, and for text what its sums are divided by.
    """
    seen = {}

    def tap(name: str, output: Any) -> Any:
        if tapped:
            seen[name] = output
            if training:
                output.retain_grad()
        return output

    if inputs[2:]:
        ids, mask, labels, counted = inputs
        logits = model(ids, tap, mask)
        loss = next_token_loss(logits, labels, counted)
    else:
        (images, labels), counted = inputs, inputs[1].shape[0]
        logits = model(images, tap)
        loss = flow.nn.functional.cross_entropy(logits, labels)
    if training:
        (loss if parts == 1 else loss / parts).backward()
        gradients = {name: x.grad for name, x in seen.items() if x.grad is not None}
        return {"main": {"loss": loss}, "outputs": seen, "output_gradients": gradients}
    rows = logits
    if inputs[2:]:
        rows, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    best = flow.topk(rows, min(5, rows.shape[1]), dim=1)[1]
    hits = (best == labels.unsqueeze(1)).to(logits.dtype)
    top = {f"top{k}": hits[:, :k].sum() / counted for k in (1, 5)}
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

    def train_step(self, batch: Batch | TokenBatch, taps: Taps | None = None) -> float:
        setup = self._setup
        parts = batch.split(setup.ranks)[self._rank].split(setup.accumulation)
        return float(self._pass([self._inputs(x, batch) for x in parts], True, taps)["loss"])

    def evaluate(self, batch: Batch | TokenBatch, taps: Taps | None = None) -> Evaluation:
        main = self._pass([self._inputs(batch, batch)], False, taps)
        return Evaluation(
            float(main["loss"]), main["logits"], float(main["top1"]), float(main["top5"])
        )

    def evidence(self) -> str:
        return "eager" + self._fused_kernels()

    def _fused_kernels(self) -> str:
        """Its LayerNorm is a kernel only on a GPU."""
        fused = self._setup.device.startswith("cuda") and self._setup.model == "gpt2"
        return f"; fused kernels: {'layer_norm' if fused else 'none'}" * bool(self._setup.config)

    def _inputs(self, part: Batch | TokenBatch, whole: Batch | TokenBatch) -> list[Any]:
        share = np.array(whole.counted * len(part.labels) / len(whole.labels), self._setup.dtype)
        return [self._tensor(x) for x in (part if isinstance(part, Batch) else (*part, share))]

    def _pass(self, parts: list[list[Any]], training: bool, taps: Taps | None) -> dict[str, Any]:
        self._model.train(training)
        begin_phase("run")
        results = self._execute(parts, training, taps is not None)
        begin_phase("sync")
        if taps is not None:
            taps.outputs = self._arrays(results["outputs"])
            taps.gradients = self._arrays(results.get("output_gradients", {}))
        return self._arrays(results["main"])

    def _execute(self, parts: list[list[Any]], training: bool, tapped: bool) -> Results:
        if not training:
            with flow.no_grad():
                return run_pass(self._model, parts[0], training, tapped)
        self._optimizer.zero_grad()
        passes = [run_pass(self._model, part, training, tapped, len(parts)) for part in parts]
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
            flow.nn.utils.clip_grad_norm_(parameters.values(), setup.clip_norm)
        if setup.clip_value:
            flow.nn.utils.clip_grad_value_(parameters.values(), setup.clip_value)
        self._optimizer.step()
        if self._scheduler:
            self._scheduler.step()

    def _load_state(self, part: Part, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in arrays.items():
            self._set_state(name, part, self._tensor(np.asarray(array, self._setup.dtype)))

    def _set_count(self, count: int) -> None:
        _internals.state_of(self._optimizer)["step"] = count
        if self._scheduler:
            self._scheduler.last_step = count - 1
            self._scheduler.step()

    def _state(self, name: str, part: Part) -> Any:
        return _internals.state_of(self._optimizer)[self._tensors[name]].get(_STATE[part])

    def _set_state(self, name: str, part: Part, value: Any) -> None:
        _internals.state_of(self._optimizer)[self._tensors[name]][_STATE[part]] = value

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
