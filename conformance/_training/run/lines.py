"""The lines that `conformance run` prints while it trains, and at its end."""

from pathlib import Path

from conformance._core.verdict import Verdict
from conformance._io.runs.run import RunInfo, Scores, perplexity
from conformance._io.runs.state import Totals
from conformance._training.run.plan import Plan
from conformance._training.run.saved_run import SavedRun

_MOST_LOSSES = 20


def step_line(plan: Plan, run: SavedRun, against: tuple[str, float] | None) -> str:
    """The loss and the speed are those since the last line."""
    recent, language = run.recent, bool(plan.recipe.config)
    speed = f"{recent.images / recent.seconds:.1f} {'tokens' if language else 'images'}/s"
    text = f"{_loss(recent.mean_loss, language)}, {speed}, {_gibibytes(run.memory())}"
    gap = f", parameters {against[1]:.1e} from {against[0]}'s" if against else ""
    return _line(plan, run, text + gap)


def epoch_line(plan: Plan, run: SavedRun, totals: Totals) -> str:
    number = plan.epoch(run.state.step)
    loss = _loss(totals.mean_loss, bool(plan.recipe.config))
    return _line(plan, run, f"epoch {number}: {loss}, {totals.seconds:.1f} s")


def eval_line(plan: Plan, run: SavedRun, scores: Scores, images: int, seconds: float) -> str:
    language = bool(plan.recipe.config)
    text = f"eval of {images:,}{' tokens' * language}: {_scores(scores, language)}, {seconds:.1f} s"
    return _line(plan, run, text)


def finding_line(run: SavedRun) -> str:
    first = run.state.replays.findings[0]
    return (
        f"{run.label}: replay differs at step {first.step}, in {first.where}, {first.phase}. "
        "Training goes on without replay."
    )


def first_loss_line(run: SavedRun, verdict: Verdict) -> str:
    return f"{run.label}: the first loss differs: {verdict.findings[0].context}. Training goes on."


def saved_lines(label: str, folder: Path, run: RunInfo | None) -> list[str]:
    return [f"{label}: saved in {folder}", _describe_run(run)] if run else []


def _describe_run(run: RunInfo) -> str:
    losses = [f"{x:.6f}" for x in run.losses[:_MOST_LOSSES]]
    if len(run.losses) > _MOST_LOSSES:
        losses = [*losses[:3], "...", *(f"{x:.6f}" for x in run.losses[-3:])]
    lines = [f"losses: {' '.join(losses)}"] if losses else []
    ends = dict.fromkeys([*run.evaluations[:1], *run.evaluations[-1:]])
    lines += [f"eval after {x.step} steps: {_scores(x, bool(run.config))}" for x in ends]
    if usage := run.usage:
        lines.append(
            f"{usage.train_seconds:.1f} s of training; parameters "
            f"{usage.parameter_bytes / 2**20:.0f} MiB, process {_gibibytes(usage.memory_bytes)}"
        )
    gaps = ", ".join(f"{x:.1e} from {name}" for name, x in run.parameter_differences.items())
    lines += [f"mean parameter difference: {gaps}"] if gaps else []
    return "\n".join(f"  {line}" for line in lines)


def _line(plan: Plan, run: SavedRun, text: str) -> str:
    width = len(str(plan.steps))
    return f"[{run.state.step:>{width}}/{plan.steps}] {run.target.name:<15} {text}"


def _loss(loss: float, language: bool) -> str:
    return f"loss {loss:.6f}" + f", perplexity {perplexity(loss):.5g}" * language


def _scores(x: Scores, language: bool) -> str:
    return f"{_loss(x.loss, language)}, top-1 {x.top1:.1%}, top-5 {x.top5:.1%}"


def _gibibytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
