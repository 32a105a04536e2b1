"""The worker of a rank other than 0. Needs only NumPy and the framework."""

import contextlib
import importlib
from pathlib import Path

import numpy as np

from conformance._runs.ensemble import perform
from conformance._workers.channel import Channel
from conformance._workers.serve import Job, _outcome, finish, is_installed, read_setup


def serve_replica(job: Job, folder: Path) -> None:
    """It does as rank 0 says, until that ends or it fails itself."""
    leader = Channel.inherited(job["leader"])

    def follow() -> Job:
        if not is_installed(job["requires"]):
            return {"missing": job["requires"]}
        adapter = importlib.import_module(job["module"])
        own = {key: job["setup"][key] for key in ("device", "threads", "options")}
        with contextlib.suppress(EOFError, ConnectionError), np.errstate(all="ignore"):
            setup = read_setup({"setup": leader.receive()[0] | own | {"graph_folder": ""}})
            adapter.environment(setup.mode, setup.device)
            trainer = adapter.build(setup)
            while True:
                message, arrays = leader.receive()
                leader.send(*perform(trainer, arrays, **message))
        return {"result": {}}

    finish(folder, _outcome(follow), leader.hang_up)
