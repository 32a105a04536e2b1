"""How far a target's run has come: all that a checkpoint keeps besides tensors."""

import msgspec

from conformance._core.coverage import Coverage, best
from conformance._core.verdict import Finding, Verdict
from conformance._io.runs.run import ReplayReport, Scores


class Totals(msgspec.Struct):
    """Over some batches."""

    images: int = msgspec.field(default=0, name="pictures")
    loss: float = 0.0
    """The sum over the images."""
    seconds: float = 0.0

    def add(self, images: int, loss: float, seconds: float) -> None:
        self.images += images
        self.loss += images * loss
        self.seconds += seconds

    @property
    def mean_loss(self) -> float:
        return self.loss / self.images


class ReplayTotals(msgspec.Struct):
    """All of a run's replays in a fixed amount of memory."""

    steps: int = 0
    evaluations: int = 0
    tensors: int = 0
    used: tuple[float, str] = (0.0, "")
    unjudged: int = 0
    """In so many, the untapped graph rounded otherwise, and no golden's bounds applied."""
    findings: list[Finding] = []
    divergences: list[str] = []
    layers: dict[str, dict[str, float]] = {}
    coverage: Coverage = {}
    doubt: str = ""

    def add(self, replay: ReplayReport, verdict: Verdict, bounded: bool) -> None:
        self.steps += len(replay.steps)
        self.evaluations += not replay.steps
        self.tensors += sum(replay.checked.values())
        self.used = max(self.used, replay.used)
        self.unjudged += not bounded and any(entry.gaps for entry in replay.untapped)
        for phase, shares in replay.layers.items():
            own = self.layers.setdefault(phase, {})
            own |= {name: max(share, own.get(name, 0.0)) for name, share in shares.items()}
        self.findings, self.doubt = self.findings or verdict.findings, self.doubt or verdict.doubt
        self.coverage = best([self.coverage, verdict.coverage])
        self.divergences = list(dict.fromkeys([*self.divergences, *verdict.divergences]))

    def fill(self, verdict: Verdict) -> Verdict:
        verdict.findings, verdict.divergences = self.findings, self.divergences
        verdict.layers, verdict.coverage, verdict.doubt = self.layers, self.coverage, self.doubt
        verdict.summary = (
            f"{self.tensors:,} tensors in {self.steps} step{'s' * (self.steps != 1)} "
            f"and {self.evaluations} eval{'s' * (self.evaluations != 1)}; "
            f"uses {self.used[0]:.0%} of its bounds ({self.used[1]})"
        )
        if self.unjudged:
            verdict.summary += (
                f"; in {self.unjudged} of them taps change the rounding, so the untapped "
                "graph is left to the graph check"
            )
        return verdict


class RunState(msgspec.Struct):
    step: int = 0
    """The updates so far. With the recipe, it is the position in the data."""
    first_step: int = 0
    """Where the run began, if from another's checkpoint."""
    log_bytes: int = 0
    epoch: Totals = msgspec.field(default_factory=Totals)
    run: Totals = msgspec.field(default_factory=Totals)
    peak_memory_bytes: int = 0
    evaluations: list[Scores] = []
    held_out: list[Scores] = []
    """Of the first validation batch, before and after the steps that a golden covers."""
    differences: dict[str, float] = {}
    """The last mean parameter difference from each other target."""
    breaches: list[Finding] = []
    replays: ReplayTotals = msgspec.field(default_factory=ReplayTotals)
    first_loss: Verdict | None = None
    """Of the latest start, unless an earlier one differed."""
