"""Getting each layer's output and gradient out of a model, in any mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

Tensors = dict[str, Any]


class Tapper:
    """A probe is a zero added to a layer's output: its gradient is that output's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._seen: Tensors = {}
        self._probes: Tensors = {}

    def run(self, inputs: list[Any], probes: Tensors) -> tuple[Any, Tensors]:
        seen: Tensors = {}
        self._seen, self._probes = seen, probes
        with self._hooks():
            logits = self._model(*inputs)
        self._seen, self._probes = {}, {}
        return logits, seen

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        hooks = []
        for name, layer in self._model.named_sublayers():
            if name.endswith(".relu"):
                block = name.removesuffix(".relu")
                hooks.append(layer.register_forward_pre_hook(partial(self._sum, block)))
                hooks.append(layer.register_forward_post_hook(partial(self._shared_relu, block)))
            elif not layer.sublayers():
                hooks.append(layer.register_forward_post_hook(partial(self._record, name)))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _record(self, name: str, layer: Any, inputs: Any, output: Any) -> Any:
        if not self._probes:
            self._seen[name] = output
            return output
        # A copy, because to_static lets later operators overwrite a returned tensor in place.
        self._seen[name] = output.clone()
        self._seen[name].stop_gradient = True
        return output + self._probes[name]

    def _sum(self, block: str, layer: Any, inputs: Any) -> Any:
        if next(reversed(self._seen)).endswith(("bn1", "bn2")):
            return None
        return (self._record(f"{block}.add", layer, (), inputs[0]),)

    def _shared_relu(self, block: str, layer: Any, inputs: Any, output: Any) -> Any:
        last = next(reversed(self._seen))
        number = "3" if last.endswith("add") else last[-1]
        return self._record(f"{block}.relu{number}", layer, inputs, output)
