"""A worker that runs one operator example after another."""

import importlib
from collections.abc import Callable

import numpy as np

from conformance._core.contract import Arrays
from conformance._worker.service import Job, Service


class OperatorService(Service):
    _prepared: tuple[Job, Callable[[Arrays], Arrays]] | None = None

    def introduce(self) -> Job:
        found = super().introduce()
        modules = map(importlib.import_module, self._job["operators"])
        self._owners = {name: module for module in modules for name in module.OPERATORS}
        return found | {"operators": list(self._owners)}

    def run(self, call: Job, inputs: Arrays) -> Arrays:
        """Examples that differ only in their values come in a row, and share one compilation."""
        prepared, self._prepared = self._prepared, None
        if prepared is None or prepared[0] != call:
            del prepared
            prepared = call, self._owners[call["operator"]].prepare(call)
        results = {name: np.asarray(x) for name, x in prepared[1](inputs).items()}
        self._prepared = prepared
        return results
