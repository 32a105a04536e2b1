"""Weights that start tied, or are declared tied, stay equal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from conformance._audit.worker.invariants.invariant import Invariant
from conformance._audit.worker.listener import Host
from conformance._core.audit import Weight


class _Tie(NamedTuple):
    """Of two modules' `weight`."""

    first: Any
    second: Any
    how: str
    is_certain: bool


class Ties(Invariant):
    name, kind = "untied", "state"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._ties: list[_Tie] | None = None

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        if self._ties is None:
            self._ties = [*self._declared(), *self._at_the_start()]
        return self._check

    def _weight(self, module: Any) -> Any:
        return self.watcher.tensors(module).get("weight")

    def _declared(self) -> Iterator[_Tie]:
        """As in Transformers."""
        for model in self.ledger.names.modules:
            config = vars(model).get("config")
            if getattr(config, "tie_word_embeddings", False) and getattr(
                model, "_tied_weights_keys", None
            ):
                with suppress(Exception):
                    ends = model.get_input_embeddings(), model.get_output_embeddings()
                    if self._weight(ends[0]).shape == self._weight(ends[1]).shape:
                        yield _Tie(*ends, "are declared to be tied", True)

    def _at_the_start(self) -> Iterator[_Tie]:
        """An embedding and a linear layer. Layers of one kind are often copies that are to part."""
        modules = [x for x in self.ledger.names.modules if self._weight(x) is not None]
        for table in (x for x in modules if "Embedding" in type(x).__name__):
            for head in (x for x in modules if "Linear" in type(x).__name__):
                if self._weight(head) is self._weight(table):
                    yield _Tie(table, head, "started as one weight", True)
                elif self._have_one_size(table, head) and self._are_equal(table, head):
                    yield _Tie(table, head, "started equal", False)

    def _have_one_size(self, *modules: Any) -> bool:
        a, b = (sorted(self._weight(x).shape) for x in modules)
        return a == b

    def _are_equal(self, *modules: Any) -> bool:
        a, b = map(self._weight, modules)
        if a is b or a is None or b is None:
            return True
        first, second = (self.watcher.read(x) for x in (a, b))
        # Paddle's linear layers keep their weights transposed.
        return any(np.array_equal(first, x) for x in (second, second.T))

    def _check(self) -> None:
        self.was_checked |= bool(self._ties)
        for tie in [x for x in self._ties or () if not self._are_equal(x.first, x.second)][:1]:
            self._ties, names = [], map(self.ledger.names.of, tie[:2])
            text = "{} and {} {}, and differ after an update. Let both use one parameter".format(
                *names, tie.how
            )
            if tie.is_certain:
                self.contradiction("update", text, tensor=self._weight(tie.second))
            else:
                self.suspicion(text)
