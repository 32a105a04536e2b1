"""Getting each layer's output and gradient out of a model, compiled or not."""

from functools import partial
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]


class Tapper:
    """Hooks that do nothing outside `run`, so an untapped graph holds no trace of them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._seen: Tensors | None = None
        self._probes: Tensors = {}
        self._last = ""
        for name, module in model.named_modules():
            if name.endswith(".relu"):
                block = name.removesuffix(".relu")
                module.register_forward_pre_hook(partial(self._before_shared_relu, block))
                module.register_forward_hook(partial(self._after_shared_relu, block))
            elif not any(module.children()):
                module.register_forward_hook(partial(self._after, name))

    def run(self, inputs: tuple[Any, ...], probes: Tensors) -> tuple[torch.Tensor, Tensors]:
        """A probe is a zero added to a layer's output: its gradient is that output's."""
        seen: Tensors = {}
        self._seen, self._probes = seen, probes
        logits = self._model(*inputs)
        self._seen, self._probes = None, {}
        return logits, seen

    def probes(self, inputs: tuple[Any, ...]) -> Tensors:
        self._model.eval()
        with torch.no_grad():
            seen = self.run(inputs, {})[1]
        self._model.train()
        return {name: torch.zeros_like(x, requires_grad=True) for name, x in seen.items()}

    def _after(self, name: str, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if self._seen is None:
            return output
        self._seen[name], self._last = output, name
        # Either way a new tensor: the next layer may work in place.
        return output + self._probes[name] if self._probes else output.clone()

    def _before_shared_relu(self, block: str, module: Any, inputs: Any) -> Any:
        if self._seen is None or self._last.endswith(("bn1", "bn2")):
            return None
        return (self._after(f"{block}.add", module, (), inputs[0]),)

    def _after_shared_relu(self, block: str, module: Any, inputs: Any, output: Any) -> Any:
        if self._seen is None:
            return output
        number = "3" if self._last.endswith("add") else self._last[-1]
        return self._after(f"{block}.relu{number}", module, inputs, output)
