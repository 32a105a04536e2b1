"""Where each target's run starts: afresh, from its own checkpoint, or from another's."""

from dataclasses import dataclass
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.guard import protect
from conformance._io.ownership import OutputFolder
from conformance._io.runs import checkpoint, log
from conformance._io.runs.checkpoint import CheckpointHeader
from conformance._io.runs.run import STARTS
from conformance._io.runs.state import RunState
from conformance._training.run.plan import Plan


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    header: CheckpointHeader
    state: RunState


def result_files(target: str) -> dict[str, bytes]:
    """The files in --out that a new run of the target replaces, with how each starts."""
    starts = STARTS | {log.FILE_NAME: log.START}
    return {f"{target}/{name}": start for name, start in starts.items()}


def find_resume_point(plan: Plan, folder: Path, dtype: str) -> ResumePoint | None:
    """Refuses whatever would lose a checkpoint, or would not continue it faithfully."""
    options, own = plan.options, folder / checkpoint.FILE_NAME
    out = OutputFolder("--out", options.out)
    if options.resume_from:
        path = _file_of(options.resume_from)
        if not options.resume and path.resolve() == own.resolve():
            raise CannotJudge(f"{path} is this run's own checkpoint. Use --resume.")
        protect([path], unless="--out" * options.resume)
    if own.exists() and options.resume:
        header = _fitting_header(plan, own)
        _require_same_run(plan, header, own, dtype)
        out.require_replaceable(result_files(folder.name))
        return ResumePoint(own, header, header.state)
    if own.exists() and not options.overwrite:
        raise CannotJudge(
            f"{folder} holds a checkpoint. Go on from it with --resume, replace it with "
            "--overwrite, or choose another --out."
        )
    if not options.overwrite:
        out.require_replaceable(result_files(folder.name))
    if (given := options.resume_from) is None:
        return None
    path = _file_of(given)
    header = _fitting_header(plan, path)
    step = header.state.step
    return ResumePoint(path, header, RunState(step=step, first_step=step))


def _file_of(given: Path) -> Path:
    return given / checkpoint.FILE_NAME if given.is_dir() else given


def _fitting_header(plan: Plan, path: Path) -> CheckpointHeader:
    header, wanted = checkpoint.load_header(path), checkpoint.binding_settings(plan.recipe)
    # A checkpoint that does not say how its batches were split had whole ones.
    settings = {"parallel.ranks": 1, "parallel.accumulation": 1} | header.settings
    changes = [
        f"`{key}` was {old!r}, is {wanted.get(key)!r}"
        for key, old in settings.items()
        # The fingerprint covers the tokens, wherever the tokenizer lies.
        if old != wanted.get(key) and key != "data.tokenizer"
    ]
    if header.data != plan.feed.fingerprint:
        changes.append("the training data or their labels are not the same")
    if changes:
        raise CannotJudge(
            f"{path} is from another training: {'; '.join(changes)}. Repeat that run's recipe and "
            "flags, or take only its weights with --weights."
        )
    if header.state.step > plan.steps:
        raise CannotJudge(
            f"{path} is at step {header.state.step}, past this run's {plan.steps}. "
            "Raise --steps or --epochs."
        )
    return header


def _require_same_run(plan: Plan, header: CheckpointHeader, path: Path, dtype: str) -> None:
    logged = path.with_name(log.FILE_NAME)
    for wrong, problem in (
        (header.target != path.parent.name, f"it was written by {header.target}"),
        (header.dtype != dtype, f"it was trained in {header.dtype}"),
        (
            header.weights != plan.weights_digest and not header.state.first_step,
            "it started from other weights",
        ),
        (
            not logged.exists() or logged.stat().st_size < header.state.log_bytes,
            f"its {log.FILE_NAME} is missing or cut short",
        ),
    ):
        if wrong:
            raise CannotJudge(
                f"{path} cannot go on as this run: {problem}. Start a new run from it, with "
                "--resume-from and another --out."
            )
