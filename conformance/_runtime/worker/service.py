"""The one protocol of a worker: it introduces itself, and then answers one request after another.

A request names a method of a service, with its arguments. The reply is an outcome: a "result", or
why there is none.
"""

import gc
import importlib
import platform
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.contract import Refused, Setup, Unavailable
from conformance._runtime.worker import forks
from conformance._runtime.worker.channel import Channel
from conformance._runtime.worker.machine import describe_driver

Job = dict[str, Any]
PROGRESS = "progress.txt"
_MOST_CHARACTERS = 8000
_LAST_FRAMES = 10
"""So that what the framework printed before is still in the part of the log that is shown."""


class Service:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self._forked = job, folder, False

    def serve(self) -> None:
        channel = Channel.inherited(self._job["channel"])
        self.stage(f"importing {self._job['requires']}")
        channel.send(outcome_of(self._begin, channel) | {"forked": self._forked})
        while True:
            request = channel.receive()
            if request["stage"]:
                self.stage(request["stage"])
            with np.errstate(all="ignore"):
                channel.send(outcome_of(perform, self, request))
            del request

    def _begin(self, channel: Channel) -> Job:
        if self._job.get("forks") and hasattr(self._adapter, "preload"):
            with _importing():
                may_fork = self._adapter.preload()
            if may_fork:
                job, self._folder = forks.fork_for_each_job(channel, self._folder)
                self._job, self._forked = self._job | job, True
        return self.introduce()

    def leave(self) -> None:
        """The process that forked this one answers."""
        forks.leave()

    def stage(self, text: str) -> None:
        """The parent shows it, and takes any change for a sign of life."""
        (self._folder / PROGRESS).write_text(text, encoding="utf-8")

    def introduce(self) -> Job:
        return self.environment(self._job["mode"])

    def environment(self, mode: str) -> Job:
        device = self._job["device"]
        with _importing():
            found = asdict(self._adapter.environment(mode, device))
        found["versions"] |= {"numpy": np.__version__, "python": platform.python_version()}
        found["versions"] |= describe_driver(device)
        return found

    @cached_property
    def _adapter(self) -> Any:
        with _importing():
            return importlib.import_module(self._job["module"])

    @cached_property
    def _setup(self) -> Setup:
        given = self._job["setup"]
        return Setup(**given | {key: tuple(given[key]) for key in ("schedule", "no_decay")})


def perform(service: object, request: Job) -> Any:
    return getattr(service, request["action"])(**request["arguments"])


def outcome_of(action: Callable[..., Any], *arguments: Any) -> Job:
    try:
        return {"result": action(*arguments)}
    except Unavailable as lack:
        # An operator's call also names the options that ask for what is lacking.
        return {"unavailable": "".join(map(str, lack.args[:1])), "options": lack.args[1:]}
    except Refused as reason:
        return {"refused": str(reason)}
    except Exception as error:
        traceback.print_exc(-_LAST_FRAMES)
        return {"raised": f"{type(error).__name__}: {str(error).strip()}"[:_MOST_CHARACTERS]}


@contextmanager
def _importing() -> Iterator[None]:
    """Without the garbage collector, which would take a fifth of a framework's import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class ProbeService(Service):
    """For `doctor`, which asks about each mode by itself."""

    def introduce(self) -> Job:
        return {"module": self._adapter.__name__}
