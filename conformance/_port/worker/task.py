"""How a batch goes into a user's model, and how a loss comes out of it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from conformance._core.contract import IMAGES, Array, Arrays, Refused
from conformance._core.user_model import Tensors, UserModel

LossKind = Literal["", "default", "own", "given"]
"""Cross entropy of each output, the model's own, or a user's function. Empty is a default that
neither side departs from, so that there is nothing to judge."""
ROW_LABELS = "<rows>"
_TARGETS = {"label", "labels", "target", "targets", "y"}
_MOST_ROWS = 2**16


class Task:
    def __init__(
        self,
        model: UserModel,
        spec: str,
        batch: Arrays,
        pictures: bool,
        loss: Callable[[Any, Any], Any] | None,
    ) -> None:
        self._model, self.spec, self.pictures, self.function = model, spec, pictures, loss
        self.keywords = {} if pictures else _keywords(model.modules[""], batch, spec)
        """The model's argument, by each name of the batch that it takes."""
        self.counted: list[int] | None = None
        """The outputs that the default loss takes, if not all."""

    def demand(self, batch: Arrays) -> str:
        """What to tell a user whose code raises on it."""
        if self.pictures:
            size = f"{list(batch[IMAGES].shape)}; --image-size changes their size"
            return f"It must take images of {size}, and --inputs gives it others."
        given = (f"{name} {x.dtype}{list(x.shape)}" for name, x in batch.items())
        return f"It must take {', '.join(given)}."

    def arrays(self, batch: Arrays) -> Arrays:
        """Those that the framework gets as tensors."""
        labels = batch.get("labels")
        if not (self.function or self.pictures):
            labels = 7 * np.arange(_MOST_ROWS)
        rows = {} if self.function or labels is None else {ROW_LABELS: labels}
        return {f"<input {name}>": x for name, x in batch.items() if x.ndim} | rows

    def batch(self, given: Tensors, constants: Mapping[str, Any]) -> dict[str, Any]:
        own = {k[7:-1]: x for k, x in given.items() if k.startswith("<input ")}
        return {**own, **constants}

    def call(self, model: Callable[..., Any], batch: Mapping[str, Any]) -> Any:
        """On copies, since the model may work in place."""
        if self.pictures:
            return model(batch[IMAGES].clone())
        own = {key: batch[name] for name, key in self.keywords.items()}
        return model(**{k: x.clone() if hasattr(x, "shape") else x for k, x in own.items()})

    def own_losses(self, result: Any, outputs: Tensors) -> list[str]:
        """The outputs whose sum is the loss, if the model returns one and no function is given."""
        scalars = [name for name, x in outputs.items() if list(x.shape) in ([], [1])]
        if self.function or not scalars:
            return []
        if "loss" in scalars:
            return ["loss"]
        if len(scalars) == len(outputs) and isinstance(result, dict):
            return scalars
        # Behind the logits it may be an auxiliary loss, unless the model was given labels.
        labelled = any(name in _TARGETS for name in self.keywords)
        return scalars[:1] if labelled or scalars[0] == next(iter(outputs)) else []

    def given_loss(self, result: Any, batch: Mapping[str, Any]) -> Any:
        assert self.function is not None
        loss = self.function(result, dict(batch))
        if not self._model.is_float(loss) or any(size > 1 for size in loss.shape):
            found = list(loss.shape) if self._model.is_float(loss) else type(loss).__name__
            raise Refused(
                f"the loss for your model {self.spec} returned {found}. Return one number, as a "
                "float tensor of that framework."
            )
        return loss

    def default_loss(self, outputs: list[Any], given: Tensors) -> Any:
        """Each output is taken for logits, whatever its shape."""
        terms = []
        for x in outputs if self.counted is None else [outputs[i] for i in self.counted]:
            if len(x.shape) < 2 and not self.pictures:
                terms.append((x * x).mean())
                continue
            # A framework's cross entropy may overwrite the tensor whose view it is given.
            rows = x.clone().reshape([x.shape[0], -1])
            labels = given[ROW_LABELS] if self.pictures else given[ROW_LABELS][: rows.shape[0]]
            terms.append(self._model.cross_entropy(rows, labels % rows.shape[1]))
        return sum(terms)


def constants_of(batch: Arrays) -> dict[str, Any]:
    """An array without axes stands for a Python number or bool."""
    return {name: x.item() for name, x in batch.items() if not x.ndim}


def is_continuous(x: Array) -> bool:
    """Whether noise may move it. Floats that are all whole numbers are masks, labels or places."""
    return x.dtype.kind == "f" and x.ndim > 0 and not np.array_equal(x, np.round(x))


def _keywords(root: Any, batch: Arrays, spec: str) -> dict[str, str]:
    parameters = inspect.signature(getattr(root, "forward", root)).parameters.values()
    named = {x.name: x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters)
    missing = [k for k, x in named.items() if x.default is x.empty and k not in batch]
    found = {name: name for name in batch if name in named or takes_any}
    # Ports often differ in what they call their one input.
    spare = [k for k, x in batch.items() if k not in named and k not in _TARGETS and x.ndim]
    if len(missing) == 1 and len(spare) == 1:
        return found | {spare[0]: missing[0]}
    if missing or not found:
        raise Refused(
            f"your model {spec} takes ({', '.join(missing or named)}), but the inputs are "
            f"({', '.join(batch)}). Name them after its keyword arguments."
        )
    return found
