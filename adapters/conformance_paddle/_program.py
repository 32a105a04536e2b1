"""Training with a hand-built `Program` and an `Executor`, the optimizer inside the program."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from conformance import Batch, Evaluation, Part, Refused, Setup, Taps, TokenBatch, Unavailable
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
from conformance_paddle._taps import Tapper
from conformance_paddle._to_static import operator_names


def _placeholders(setup: Setup) -> dict[str, Any]:
    size, data = setup.image_size, paddle.static.data
    if setup.config:
        fields = {x: data(x, [-1, setup.sequence_length], "int64") for x in TokenBatch._fields}
        return fields | {"counted": data("counted", [], setup.dtype)}
    shape = [-1, size, size, 3] if setup.channels_last else [-1, 3, size, size]
    return {"images": data("images", shape, setup.dtype), "labels": data("labels", [-1], "int64")}


class _Program:
    """One program. All of them give their tensors the same names, and so share them."""

    def __init__(self, setup: Setup, training: bool, tapped: bool) -> None:
        self.main, self.startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(self.main, self.startup), paddle.utils.unique_name.guard():
            inputs, labels, counted = split_inputs(_placeholders(setup))
            model = make_model(setup)
            if not training:
                model.eval()
            logits, seen = Tapper(model).run(inputs, {}) if tapped else (model(*inputs), {})
            loss, top = loss_and_accuracy(logits, labels, counted, training)
            tensors = named_tensors(model)
            self.variables = {"value": {name: tensor.name for name, tensor in tensors.items()}}
            self.fetches: dict[str, dict[Any, Any]] = {
                "results": dict(enumerate([loss, logits, *top])),
                "outputs": seen,
            }
            if training:
                trained = {name: x for name, x in tensors.items() if not x.stop_gradient}
                sources = trained | seen
                found = paddle.static.gradients([loss], list(sources.values()))
                gradients = dict(zip(sources, found, strict=True))
                self.fetches["gradients"] = {name: gradients[name] for name in trained}
                self.fetches["output_gradients"] = {name: gradients[name] for name in seen}
                if not tapped:
                    self._add_update(Optimizer(setup, model), trained)
        if setup.graph_folder:
            name = f"{'train' if training else 'eval'}{'-tapped' * tapped}.txt"
            Path(setup.graph_folder, name).write_text(str(self.main), "utf-8")

    def _add_update(self, optimizer: Optimizer, trained: dict[str, Any]) -> None:
        self.optimizer, gradients = optimizer, self.fetches["gradients"]
        try:
            optimizer.own.apply_gradients([(x, gradients[name]) for name, x in trained.items()])
        except NotImplementedError:
            if not isinstance(_internals.clipping_of(optimizer.own), paddle.nn.ClipGradByValue):
                raise
            raise Unavailable(
                f"Paddle {paddle.__version__} has no ClipGradByValue in a Program."
            ) from None
        for part in optimizer.parts:
            self.variables[part] = {k: optimizer.state(x, part).name for k, x in trained.items()}

    def run(self, executor: Any, feed: dict[str, Any]) -> dict[str, dict[Any, Any]]:
        wanted = [value for group in self.fetches.values() for value in group.values()]
        found = executor.run(self.main, feed, wanted, return_numpy=False)
        arrays = map(np.asarray, found)
        return {kind: {key: next(arrays) for key in group} for kind, group in self.fetches.items()}


class ProgramTrainer:
    def __init__(self, setup: Setup) -> None:
        if setup.ranks * setup.accumulation > 1 or setup.precision.endswith("16"):
            raise Unavailable(
                "DataParallel, accumulation and auto_cast are for dygraph and to_static, "
                "not for a hand-built Program. Use paddle_static."
            )
        paddle.enable_static()
        if paddle.in_dynamic_mode():
            raise Refused("paddle.enable_static() fell back silently to dygraph.")
        self._setup, self._layouts = setup, Layouts(setup)
        self._executor = paddle.static.Executor(setup.device.replace("cuda", "gpu"))
        self._training = _Program(setup, training=True, tapped=False)
        self._programs = {(True, False): self._training}
        self._executor.run(self._training.startup)
        self._gradients: dict[str, NDArray[Any]] = {}

    def load(self, values: Mapping[str, NDArray[Any]], velocities: Mapping[str, Any]) -> None:
        for part, source in (("value", values), ("velocity", velocities)):
            for name, value in source.items():
                self._set(name, part, value)

    def resume(self, count: int, state: Mapping[Part, Mapping[str, NDArray[Any]]]) -> None:
        for name, part, value in self._training.optimizer.resume(count, state):
            self._set(name, part, value)

    def read(self, name: str, part: Part = "value") -> NDArray[Any]:
        if part != "gradient":
            return self._layouts.convert(name, np.asarray(self._stored(name, part)))
        found = self._gradients.get(name)
        return (
            np.zeros_like(self.read(name)) if found is None else self._layouts.convert(name, found)
        )

    def train_step(self, batch: Batch | TokenBatch, taps: Taps | None = None) -> float:
        self._gradients = {}
        fetched = self._run(True, batch, taps)
        self._gradients = fetched["gradients"]
        if taps is None:
            self._training.optimizer.count_step()
        return float(fetched["results"][0])

    def evaluate(self, batch: Batch | TokenBatch, taps: Taps | None = None) -> Evaluation:
        loss, logits, top1, top5 = self._run(False, batch, taps)["results"].values()
        return Evaluation(float(loss), logits, float(top1), float(top5))

    def evidence(self) -> str:
        sizes = (str(len(program.main.global_block().ops)) for program in self._programs.values())
        kernels = fused_kernels(self._setup, operator_names([self._training.main]))
        return f"Executor ran programs of {', '.join(sizes)} operators{kernels}"

    def _run(
        self, training: bool, batch: Batch | TokenBatch, taps: Taps | None
    ) -> dict[str, dict[Any, Any]]:
        key = (training, taps is not None)
        if key not in self._programs:
            self._programs[key] = _Program(self._setup, *key)
        fetched = self._programs[key].run(self._executor, own_arrays(batch, batch, self._setup))
        if taps is not None:
            taps.outputs = from_own_layout(fetched["outputs"], self._setup)
            taps.gradients = from_own_layout(fetched.get("output_gradients", {}), self._setup)
        return fetched

    def _set(self, name: str, part: str, value: NDArray[Any]) -> None:
        array = np.ascontiguousarray(self._layouts.convert(name, value), self._setup.dtype)
        self._stored(name, part).set(array, self._executor.place)

    def _stored(self, name: str, part: str) -> Any:
        variable = self._training.variables[part][name]
        return paddle.static.global_scope().find_var(variable).get_tensor()
