"""The runs that are still training, and doing one thing with all of them at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from conformance._core.errors import CannotJudge
from conformance._runtime.progress import Progress
from conformance._training.run.saved_run import SavedRun

T = TypeVar("T")


class RunGroup:
    """One that fails leaves the group, and the others go on."""

    def __init__(
        self,
        runs: Iterable[SavedRun],
        at_once: int,
        progress: Progress,
        on_failure: Callable[[SavedRun, CannotJudge], None],
    ) -> None:
        self.runs = list(runs)
        self._threads = ThreadPoolExecutor(at_once)
        self.progress, self._on_failure = progress, on_failure

    def each(self, runs: Iterable[SavedRun], action: Callable[[SavedRun], T]) -> dict[SavedRun, T]:
        futures = {x: self._threads.submit(action, x) for x in runs if x in self.runs}
        busy = futures.items()
        self.progress.wait(
            futures.values(), lambda: {x.label: x.stage for x, y in busy if y.running()}
        )
        results = {}
        for run, future in futures.items():
            try:
                results[run] = future.result()
            except CannotJudge as error:
                self.dismiss(run)
                self._on_failure(run, error)
        return results

    def dismiss(self, run: SavedRun) -> None:
        self.runs.remove(run)
        run.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for run in self.runs:
            run.interrupt()
        self._threads.shutdown()
        for run in self.runs:
            run.close()
