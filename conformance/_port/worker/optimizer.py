"""A user's optimizer and scheduler, driven with given weights and gradients."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays, Refused
from conformance._runtime.worker.users_code import blaming

SIZES = (2e-5, 6e-6, 3e-5, 1e-5, 1e-3, 3e-2, 1.0, 30.0)
"""Of the probe's gradients in each step."""
UNCLIPPED = 4
"""So many come first that are too small for any usual clipping."""
BOTH, WEIGHT_ONLY, GRADIENT_ONLY, TINY_GRADIENT = KINDS = range(4)
"""What an element of the probe has. They take turns."""
_MOST_ELEMENTS = 2048


class UserOptimizer:
    def __init__(self, model: Any, function: Callable[[Any], Any], spec: str) -> None:
        self._model, self._spec = model, spec
        with self._running("Mend it. It is called with the model."):
            made = function(model.modules[""])
        both = list(made) if isinstance(made, tuple | list) else [made]
        if len(both) not in (1, 2) or not all(
            hasattr(x, "step") for x in both[: 1 + (both[-1] is not None)]
        ):
            raise Refused(
                f"your optimizer {spec} returned {type(made).__name__}. Return an optimizer, or "
                "one and its scheduler."
            )
        self._optimizer, self._scheduler = both[0], both[1] if both[1:] else None
        wanted = inspect.signature(self._scheduler.step).parameters if self._scheduler else {}
        self._metric = [1.0] * ("metrics" in wanted)

    def step(self, weights: Mapping[str, Array], gradients: Mapping[str, Array]) -> None:
        self._model.load(weights)
        self._model.load_gradients(gradients)
        with self._running():
            self._optimizer.step()

    def advance(self) -> None:
        """The schedule, by one step. One that waits for a plateau sees one."""
        with self._running(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if self._scheduler:
                self._scheduler.step(*self._metric)

    def settings(self, name: str) -> dict[str, Any]:
        return dict(self._model.update_settings(self._optimizer, name))

    def rates(self, names: Sequence[str], steps: int) -> Array:
        """[step, name], for as long as the scheduler goes on. An unknown rate is NaN."""
        rows = []
        with suppress(Refused):
            for _ in range(steps if self._scheduler else 1):
                rows.append([float(self.settings(name).get("lr", np.nan)) for name in names])
                self.advance()
        return np.array(rows if self._scheduler else rows * steps).reshape(-1, len(names))

    def probe(self, shapes: Mapping[str, Sequence[int]], noise: float) -> Arrays:
        """[step, element]: how far it moves a sample of each weight. Each step starts anew."""
        moves: dict[str, list[Array]] = {name: [] for name in shapes}
        random = np.random.RandomState(0)
        for step in range(len(SIZES)):
            weights, gradients = {}, {}
            for name, shape in shapes.items():
                w, g = probed(int(np.prod(shape)), step)
                g = g * (1 + noise * random.uniform(-1, 1, g.shape))
                weights[name], gradients[name] = _spread(w, shape), _spread(g, shape)
            self.step(weights, gradients)
            for name, w in weights.items():
                new = np.ravel(self._model.read(name))[_places(w.size)]
                moves[name].append(new.astype(np.float64) - w.ravel()[_places(w.size)])
        return {name: np.array(own) for name, own in moves.items()}

    def _running(self, fix: str = "Mend it.") -> Any:
        return blaming(f"your optimizer {self._spec}", fix)


def probed(size: int, step: int) -> tuple[Array, Array]:
    """The sample's weights and gradients. Each keeps one sign, so nothing cancels in an update.

    Stored goldens rest on each bit of it.
    """
    count = min(size, _MOST_ELEMENTS)
    kinds, random = np.arange(count) % len(KINDS), np.random.RandomState(count)
    signs = random.choice([-1.0, 1.0], count)
    weights = signs * random.uniform(0.5, 1.5, count) * np.array([1, 1, 0, 0])[kinds]
    shares = np.random.RandomState([count, step]).uniform(0.5, 1.5, count)
    gradients = signs * shares * SIZES[step] * np.array([1, 0, 1, 1e-3])[kinds]
    return weights.astype(np.float32), gradients.astype(np.float32).astype(np.float64)


def _places(size: int) -> Any:
    count = min(size, _MOST_ELEMENTS)
    return np.arange(count) * size // max(count, 1)


def _spread(sample: Array, shape: Sequence[int]) -> Array:
    whole = np.zeros(shape, sample.dtype)
    whole.flat[_places(whole.size)] = sample
    return whole
