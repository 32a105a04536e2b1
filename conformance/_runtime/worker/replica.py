"""The worker of a rank other than 0."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from conformance._runtime.worker.channel import Channel, save_message
from conformance._runtime.worker.parallel import Rank
from conformance._runtime.worker.service import Service, outcome_of, perform
from conformance._runtime.worker.strict import StrictTrainer

OUTCOME = "outcome"
"""The file in which a rank that has failed says why."""


class _LeaderGone(Exception):
    """Unlike a framework's own `ConnectionError`, this is a proper end."""


def _on_channel(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except (EOFError, ConnectionError):
        raise _LeaderGone from None


class ReplicaService(Service):
    """Its requests come from rank 0, until that ends or this one fails."""

    def serve(self) -> None:
        leader = Channel.inherited(self._job["leader"])
        outcome = outcome_of(self._follow, leader)
        sys.stdout.flush()
        sys.stderr.flush()
        save_message(self._folder / OUTCOME, outcome)
        leader.hang_up()
        # Frameworks shut down slowly, and a rank that left would fail the rest.
        threading.Event().wait()

    def _follow(self, leader: Channel) -> None:
        adapter = self._adapter
        own = {key: self._job["setup"][key] for key in ("device", "threads", "options")}
        with suppress(_LeaderGone), np.errstate(all="ignore"):
            given = _on_channel(leader.receive)
            self._job["setup"] = given["setup"] | own | {"graph_folder": ""}
            setup = self._setup
            adapter.environment(setup.mode, setup.device)
            rank = Rank(StrictTrainer(adapter.build(setup), given["static"]), setup)
            while True:
                _on_channel(leader.send, perform(rank, _on_channel(leader.receive)))
