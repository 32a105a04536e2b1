"""A resident worker: it runs one operator example after another. Needs NumPy and the framework."""

import importlib
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from conformance._core.contract import Refused, Unavailable
from conformance._worker.channel import Channel
from conformance._worker.serve import Job, describe_mode, import_adapter, is_installed, outcome_of

_MOST_CHARACTERS = 8000


def answer(job: Job) -> None:
    channel = Channel.inherited(job["channel"])
    owners: dict[str, Any] = {}

    def introduce() -> Job:
        if not is_installed(job["requires"]):
            return {"missing": job["requires"]}
        found = describe_mode(import_adapter(job), job["mode"], job["device"])
        for module in map(importlib.import_module, job["operators"]):
            owners.update(dict.fromkeys(module.OPERATORS, module))
        return {"result": {"versions": found["result"]["versions"], "operators": list(owners)}}

    channel.send(outcome_of(introduce), {})
    prepared: tuple[Job, Callable[[Job], Job]] | None = None
    while True:
        call, arrays = channel.receive()
        message: Job = {}
        results = {}
        try:
            # Examples that differ only in their values come in a row, and share one compilation.
            if prepared is None or prepared[0] != call:
                prepared = None
                prepared = call, owners[call["operator"]].prepare(call)
            results = {name: np.asarray(x) for name, x in prepared[1](arrays).items()}
        except Unavailable as lack:
            message = {"unavailable": str(lack.args[0]), "options": lack.args[1:]}
        except Refused as reason:
            message = {"refused": str(reason)}
        except Exception as error:
            traceback.print_exc()
            prepared = None
            message = {"raised": f"{type(error).__name__}: {error}"[:_MOST_CHARACTERS]}
        channel.send(message, results)
