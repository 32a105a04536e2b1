"""The participants that are still training, and doing one thing with all of them at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from conformance._core.errors import CannotJudge
from conformance._engine.progress import Progress
from conformance._engine.training.saved_run import SavedRun

T = TypeVar("T")


class RunGroup:
    """One that fails leaves the team, and the others go on."""

    def __init__(
        self,
        members: Iterable[SavedRun],
        at_once: int,
        progress: Progress,
        on_failure: Callable[[SavedRun, CannotJudge], None],
    ) -> None:
        self.members = list(members)
        self._threads = ThreadPoolExecutor(at_once)
        self._progress, self._on_failure = progress, on_failure

    def each(
        self, members: Iterable[SavedRun], action: Callable[[SavedRun], T]
    ) -> dict[SavedRun, T]:
        futures = {x: self._threads.submit(action, x) for x in members if x in self.members}
        try:
            while wait(futures.values(), timeout=0.25).not_done:
                busy = (x for x, future in futures.items() if future.running() and x.remote_stage)
                self._progress.show("; ".join(f"{x.label}: {x.remote_stage}" for x in busy))
        finally:
            self._progress.clear()
        results = {}
        for member, future in futures.items():
            try:
                results[member] = future.result()
            except CannotJudge as error:
                self.dismiss(member)
                self._on_failure(member, error)
        return results

    def dismiss(self, member: SavedRun) -> None:
        self.members.remove(member)
        member.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for member in self.members:
            member.interrupt()
        self._threads.shutdown()
        for member in self.members:
            member.close()
