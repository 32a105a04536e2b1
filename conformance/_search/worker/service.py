"""A worker that runs one operator example after another."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from conformance._runtime.worker.service import Job, Service


class OperatorService(Service):
    _prepared: tuple[Any, Callable[[Any], Any]] | None = None

    def introduce(self) -> Job:
        found = super().introduce()
        modules = map(importlib.import_module, self._job["operators"])
        self._owners = {name: module for module in modules for name in module.OPERATORS}
        joinable = [name for name, x in self._owners.items() if hasattr(x, "prepare_together")]
        return found | {"operators": list(self._owners), "joinable": joinable}

    def run(self, call: Any, inputs: Any) -> Any:
        """One call with its arrays, or a list of each.

        Examples that differ only in their values come in a row, and share one compilation.
        """
        prepared, self._prepared, many = self._prepared, None, isinstance(call, list)
        if prepared is None or prepared[0] != call:
            del prepared
            module = self._owners[(call[0] if many else call)["operator"]]
            prepared = call, (module.prepare_together if many else module.prepare)(call)
        found = prepared[1](inputs)
        results = [
            {k: np.asarray(x) for k, x in own.items()} for own in (found if many else [found])
        ]
        self._prepared = prepared
        return results if many else results[0]
