"""The worker of a rank other than 0. Needs only NumPy and the framework."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from conformance._worker.channel import Channel
from conformance._worker.serve import (
    Job,
    finish,
    import_adapter,
    is_installed,
    outcome_of,
    read_setup,
)
from conformance._worker.trainers.parallel import perform
from conformance._worker.trainers.strict import StrictTrainer


class _LeaderGone(Exception):
    """Unlike a framework's own `ConnectionError`, this is a proper end."""


def _on_channel(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except (EOFError, ConnectionError):
        raise _LeaderGone from None


def serve_replica(job: Job, folder: Path) -> None:
    """It does as rank 0 says, until that ends or it fails itself."""
    leader = Channel.inherited(job["leader"])

    def follow() -> Job:
        if not is_installed(job["requires"]):
            return {"missing": job["requires"]}
        adapter = import_adapter(job)
        own = {key: job["setup"][key] for key in ("device", "threads", "options")}
        with contextlib.suppress(_LeaderGone), np.errstate(all="ignore"):
            given = _on_channel(leader.receive)[0]
            setup = read_setup({"setup": given["setup"] | own | {"graph_folder": ""}})
            adapter.environment(setup.mode, setup.device)
            trainer = StrictTrainer(adapter.build(setup), given["static"])
            while True:
                message, arrays = _on_channel(leader.receive)
                _on_channel(leader.send, *perform(trainer, arrays, **message))
        return {"result": {}}

    finish(folder, outcome_of(follow), leader.hang_up)
