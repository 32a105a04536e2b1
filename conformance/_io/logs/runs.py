"""A run of our own as a history: from its log, which an unfinished one has too."""

from collections import defaultdict
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.errors import CannotJudge
from conformance._io.logs.history import History, NotFinite
from conformance._io.logs.steps import Series
from conformance._io.runs import log
from conformance._io.runs.run import RunInfo

_KINDS = ("step", "eval", "difference")
_OF_EVALS = {"validation loss": "loss", "top-1": "top1", "top-5": "top5"}


def run_folder(path: Path) -> Path | None:
    """The run that `path` is, or is a file of. Other programs use these names too."""
    folder = path.parent if path.name in ("run.json", log.FILE_NAME) else path
    for name, sign in (("run.json", b'"recipe_digest"'), (log.FILE_NAME, b'{"kind": "start"')):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                if sign in file.read(1024):
                    return folder
    return None


def run_history(folder: Path, info: RunInfo | None) -> History:
    """`info` is its run.json, if it has ended."""
    history = History(str(folder), "an unfinished run", Series.exact([], []))
    try:
        if (folder / log.FILE_NAME).exists():
            _read_log(folder / log.FILE_NAME, history)
        if info:
            _read_info(info, history)
    except OverflowError:
        raise CannotJudge(f"{folder} holds a number that is too large. Repeat the run.") from None
    for name, series in {"loss": history.losses, **history.figures}.items():
        if name.endswith("loss") and not series.finite and not history.not_finite:
            step = int(series.steps[np.isfinite(series.values).argmin()])
            history.not_finite = NotFinite(name, step, "its log")
    return history


def _read_info(info: RunInfo, history: History) -> None:
    history.source = f"a run of {info.target} on {info.recipe}, {info.dtype}"
    history.losses = Series.exact(np.arange(len(info.losses)) + info.first_step, info.losses)
    steps = [scores.step for scores in info.evaluations]
    for figure, key in _OF_EVALS.items():
        history.figures[figure] = Series.exact(steps, [getattr(x, key) for x in info.evaluations])


def _read_log(path: Path, history: History) -> None:
    parts: dict[tuple[str, str], list[Any]] = defaultdict(list)

    def keep(group: str, name: str, records: list[log.LogRecord], key: str) -> None:
        if records:
            rows = [[x.step for x in records], list(map(attrgetter(key), records))]
            parts[group, name].append(np.array(rows, float))

    for records in log.read_records(path):
        steps, evals, gaps = ([x for x in records if x.kind == kind] for kind in _KINDS)
        keep("losses", "", steps, "loss")
        keep("figures", "step seconds", [x for x in steps if not x.replayed], "seconds")
        for figure, key in (_OF_EVALS | {"eval seconds": "seconds"}).items():
            keep("figures", figure, evals, key)
        for other in {x.against for x in gaps}:
            keep("differences", other, [x for x in gaps if x.against == other], "mean")
    for (group, name), own in parts.items():
        series = Series.exact(*np.concatenate(own, axis=1))
        if name:
            getattr(history, group)[name] = series
        else:
            history.losses = series
