"""A worker that stays, and does what its parent asks. Needs only NumPy and the framework."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conformance._worker.channel import Channel
from conformance._worker.instruments import Instruments
from conformance._worker.serve import (
    Job,
    describe_mode,
    import_adapter,
    is_installed,
    outcome_of,
    read_setup,
)


class Service:
    """An action is a method. It takes the arrays that came, and a table for those to send."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self._setup = job, folder, read_setup(job)

    def serve(self) -> None:
        channel = Channel.inherited(self._job["channel"])
        channel.send(outcome_of(self.introduce), {})
        while True:
            message, arrays = channel.receive()
            self.stage(message.pop("stage"))
            action, results = getattr(self, message.pop("action")), dict[str, Any]()
            with np.errstate(all="ignore"):
                channel.send(outcome_of(partial(action, arrays, results, **message)), results)
            del arrays, results

    def stage(self, text: str) -> None:
        (self._folder / "progress.txt").write_text(text, encoding="utf-8")

    def introduce(self) -> Job:
        job, setup = self._job, self._setup
        self.stage(f"importing {job['requires']}")
        if not is_installed(job["requires"]):
            return {"missing": job["requires"]}
        self._adapter = import_adapter(job)
        self._instruments = Instruments(self._adapter, setup.device)
        return describe_mode(self._adapter, setup.mode, setup.device)
