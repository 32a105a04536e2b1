"""What `conformance bench` measured of one workload on one target."""

from typing import Annotated, Literal

import msgspec

Seconds = Annotated[float, msgspec.Meta(gt=0, lt=1e9)]
Trend = Literal["faster", "slower", "same", "unclear"]


class OperatorTime(msgspec.Struct):
    """In one call of the workload, without the operators inside this one."""

    name: str
    calls: float
    seconds: float


class Change(msgspec.Struct):
    """Since a baseline."""

    word: Trend
    median_seconds: float
    """The baseline's, as are the other figures."""
    compile_seconds: float
    peak_memory_bytes: int
    differences: list[str] = []
    """Of the machine and the libraries."""
    operators: list[tuple[str, float]] = []
    """The largest moves, in seconds."""


class Timing(msgspec.Struct, kw_only=True):
    target: str
    variant: str = ""
    """Of a static target's subgraph: "fused" or "unfused"."""
    workload: str
    setting: str
    """The precision, the sizes and the axes."""
    median_seconds: Seconds
    quartile_seconds: tuple[Seconds, Seconds]
    ratio: float = 1.0
    """Of its median to that of `against`."""
    against: str = ""
    build_seconds: float = 0.0
    compile_seconds: float = 0.0
    """What the first call took beyond the median."""
    peak_memory_bytes: Annotated[int, msgspec.Meta(gt=0)]
    device_memory_bytes: int | None = None
    warm_up: int = 0
    samples: list[float] = []
    operators: list[OperatorTime] = []
    environment: dict[str, str] = {}
    change: Change | None = None

    @property
    def contender(self) -> str:
        return f"{self.target}, {self.variant}" if self.variant else self.target

    @property
    def key(self) -> tuple[str, str, str]:
        return self.contender, self.workload, self.setting
