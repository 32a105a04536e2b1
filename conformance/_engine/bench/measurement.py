"""One workload on one target, from its first call to its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance._core.axes import with_axes
from conformance._core.errors import CannotJudge, Skipped
from conformance._engine.workers.clients import Client
from conformance._io.results.result import Result
from conformance._io.results.timing import OperatorTime, Timing


@dataclass(eq=False)
class Measurement:
    workload: str
    setting: str
    variant: str
    result: Result
    show: Callable[[str], None]
    client: Client | None = None
    """None once it is out: skipped, failed or wrong."""
    build_seconds: float = 0.0
    first_seconds: float = 0.0
    warm_up: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    host_bytes: int = 0
    device_bytes: int | None = None
    operators: list[OperatorTime] = field(default_factory=list)

    @property
    def contender(self) -> str:
        return with_axes(self.result.target, self.variant)

    @property
    def needs_worker(self) -> bool:
        """Nothing has come of it yet, and it has none, or one that an earlier workload broke."""
        return not self.result.text and not (self.client and self.client.is_sound)

    def ask(self, stage: str, action: str, **arguments: Any) -> Any:
        assert self.client, "it is out"
        self.show(f"{self.contender} / {self.workload}: {stage}")
        return self.client.call(f"{self.workload}, {stage}", action, **arguments)

    def fail(self, error: CannotJudge) -> None:
        result, self.client = self.result, None
        result.status = "skipped" if isinstance(error, Skipped) else "error"
        result.text = str(error).splitlines()[0]
        result.message = "" if isinstance(error, Skipped) else f"{self.contender}: {error}"

    def timing(self) -> Timing:
        low, median, high = np.quantile(self.samples, (0.25, 0.5, 0.75)).tolist()
        environment = self.result.environment
        return Timing(
            target=self.result.target,
            variant=self.variant,
            workload=self.workload,
            setting=self.setting,
            median_seconds=median,
            quartile_seconds=(low, high),
            build_seconds=self.build_seconds,
            compile_seconds=max(0.0, self.first_seconds - median),
            peak_memory_bytes=self.host_bytes,
            device_memory_bytes=self.device_bytes,
            warm_up=len(self.warm_up),
            samples=self.samples,
            operators=self.operators,
            environment={key: x for key, x in environment.items() if key != "ran as"},
        )


@contextmanager
def attempt(*entries: Measurement) -> Iterator[None]:
    """If this fails, these entries are out, and the others go on."""
    try:
        yield
    except CannotJudge as error:
        for entry in entries:
            entry.fail(error)
