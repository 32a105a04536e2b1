"""What one `conformance run` will do, and what falls due after each step."""

from dataclasses import dataclass
from pathlib import Path

from conformance._io.goldens.divergences import Divergence
from conformance._io.goldens.golden import Golden
from conformance._io.inputs.feed import Feed
from conformance._io.recipes import Recipe
from conformance._io.runs.run import perplexity
from conformance._io.trace import Trace

CHECKPOINT_SECONDS = 600
"""On a data set, unless --checkpoint-every is given."""
_TRACED_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What the user asks of a run, beyond its recipe."""

    out: Path
    command: str = ""
    print_every: int | None = None
    replay_every: int | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    resume_from: Path | None = None
    overwrite: bool = False
    eval_only: bool = False
    trace: Trace | None = None
    trace_every: int | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: RunOptions
    recipe: Recipe
    """With its epochs turned into steps."""
    golden_steps: Recipe
    """The first steps, whose tensors are sketched, and which a golden can judge."""
    feed: Feed
    inputs_digest: str
    weights_digest: str
    golden: Golden | None
    divergences: list[Divergence]

    @property
    def steps(self) -> int:
        return 0 if self.options.eval_only else self.recipe.steps

    def figures(self, loss: float, counted: int) -> dict[str, float]:
        """As the log has them."""
        if self.recipe.config:
            return {"loss": loss, "perplexity": perplexity(loss), "tokens": counted}
        return {"loss": loss, "pictures": counted}

    def epoch(self, step: int) -> int:
        return step // (self.feed.steps_per_epoch or step + 1)

    def ends_epoch(self, done: int) -> bool:
        return _every(self.feed.steps_per_epoch, done)

    def evaluates(self, done: int) -> bool:
        return done == self.steps or self.ends_epoch(done) or not (done or self.recipe.data.path)

    def reports(self, done: int) -> bool:
        every = self.options.print_every or (10 if self.recipe.data.path else 1)
        return _every(every, done) or self.ends_epoch(done) or 0 < done == self.steps

    def replays(self, step: int) -> bool:
        every = self.options.replay_every
        return every is not None and step % every == 0

    def judges_first_loss(self, step: int) -> bool:
        """Of a run that starts at `step`. Not where a golden or replay is sure to judge more."""
        judged = self.options.replay_every or (self.golden and step == 0)
        return not (judged and step < self.steps)

    def trace_of(self, step: int) -> Trace | None:
        trace, every = self.options.trace, self.options.trace_every or self.steps // _TRACED_STEPS
        return trace if trace and trace.is_open and step % (every or 1) == 0 else None

    def saves(self, done: int, seconds_since: float) -> bool:
        if every := self.options.checkpoint_every:
            return _every(every, done) or 0 < done == self.steps
        if not self.recipe.data.path:
            return self.options.resume and 0 < done == self.steps
        return done > 0 and (self.evaluates(done) or seconds_since > CHECKPOINT_SECONDS)


def _every(period: int, done: int) -> bool:
    return bool(period and done) and done % period == 0
