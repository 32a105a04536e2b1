"""`Unavailable` means that a run cannot start. Once it has, nothing may end it as a skip."""

from collections.abc import Callable
from functools import partial
from typing import Any

from conformance._core.contract import AnyBatch, Refused, Taps, Unavailable


class StrictTrainer:
    """A trainer that may lack something until it has made its first update.

    After that only its first call with taps may, which says that it has none.
    """

    def __init__(self, trainer: Any, static: bool) -> None:
        self._trainer, self._static = trainer, static
        self._trained = False
        self._tapped: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._trainer, name)
        return partial(self._call, found, False) if callable(found) else found

    def train_step(self, batch: AnyBatch, taps: Taps | None = None) -> Any:
        loss = self._run("train_step", batch, taps)
        self._trained |= taps is None or not self._static
        return loss

    def evaluate(self, batch: AnyBatch, taps: Taps | None = None) -> Any:
        return self._run("evaluate", batch, taps)

    def _run(self, method: str, batch: AnyBatch, taps: Taps | None) -> Any:
        if taps is None:
            return self._call(getattr(self._trainer, method), False, batch)
        result = self._call(getattr(self._trainer, method), method not in self._tapped, batch, taps)
        self._tapped.add(method)
        return result

    def _call(
        self, method: Callable[..., Any], may_lack: bool, *arguments: Any, **named: Any
    ) -> Any:
        try:
            return method(*arguments, **named)
        except Unavailable as reason:
            if may_lack or not self._trained:
                raise
            raise Refused(
                f"the adapter raised Unavailable in the middle of the run: {reason} "
                "What it lacks must show by the first training step."
            ) from None
