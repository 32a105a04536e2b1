"""Running the model under `static_graph`, and proving that its schedules did the work."""

from pathlib import Path
from typing import Any

import chainer

from conformance import Refused, Taps
from conformance_chainer._model import ResNet50


class StaticChain(chainer.Chain):
    """Chainer keeps a schedule for each batch size, in training and in eval."""

    def __init__(self, model: ResNet50, seen: Taps | None) -> None:
        super().__init__()
        with self.init_scope():
            self.model = model
        self._seen = seen
        self._traces = 0
        self.schedules: dict[str, Any] = {}

    @chainer.static_graph  # type: ignore[untyped-decorator]
    def _scheduled(self, images: Any) -> Any:
        self._traces += 1
        if chainer.config.train:
            # The first call runs the forward pass twice, and must count only once.
            buffers = [x for name, x in self.model.tensors.items() if ".running_" in name]
            before = [x.copy() for x in buffers]
        logits = self.model(images, self._seen)
        if chainer.config.train:
            for buffer, old in zip(buffers, before, strict=True):
                buffer[...] = old
        return logits

    def forward(self, images: Any) -> Any:
        logits = self._scheduled(images)
        tapped = "" if self._seen is None else "-tapped"
        name = f"{'train' if chainer.config.train else 'eval'}{tapped}-{len(images)}"
        self.schedules[name] = getattr(self, "static_schedule", None)
        if self.schedules[name] is None or self._traces > len(self.schedules):
            raise Refused(
                "static_graph fell back silently to define-by-run. "
                "Check chainer.config.use_static_graph."
            )
        return logits

    def dump(self, folder: Path) -> None:
        for name, schedule in self.schedules.items():
            passes = {"forward": schedule, "backward": schedule.backward_schedule_func}
            lines = (
                f"{direction}: {_describe(call)}\n"
                for direction, own in passes.items()
                for call in (own.schedule_info_list if own else ())
            )
            (folder / f"{name}.txt").write_text("".join(lines), encoding="utf-8")


def _describe(call: Any) -> str:
    """Arrays go by their numbers in the schedule."""
    inputs, results = (
        ", ".join(f"a{number}" for _, number in hooks)
        for hooks in (call.inputs_hooks, call.outputs_hooks + call.return_hooks)
    )
    name = type(call.function_node).__name__ if call.function_node else call.func.__name__
    return f"{results} = {name}({inputs})"
