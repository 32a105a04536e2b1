"""A run of our own as a history: from its log, which an unfinished one has too."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from conformance._errors import CannotJudge
from conformance._files import check_format
from conformance._logs.documents import object_lines
from conformance._logs.history import History
from conformance._logs.sheet import Sheet
from conformance._logs.steps import Series
from conformance._runs import log
from conformance._runs.run import RunInfo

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
    if (folder / log.FILE_NAME).exists():
        _read_log(folder / log.FILE_NAME, history)
    if info:
        history.source = f"a run of {info.target} on {info.recipe}, {info.dtype}"
        history.losses = Series.exact(np.arange(len(info.losses)) + info.first_step, info.losses)
        steps = [scores.step for scores in info.evaluations]
        for figure, key in _OF_EVALS.items():
            history.figures[figure] = Series.exact(
                steps, [getattr(x, key) for x in info.evaluations]
            )
    return history


def _read_log(path: Path, history: History) -> None:
    sheet = Sheet(path)
    parts: dict[tuple[str, str], list[Any]] = defaultdict(list)

    def keep(group: str, name: str, rows: list[Any], key: str) -> None:
        if rows:
            steps, values = [x["step"] for x in rows], [float(x[key]) for x in rows]
            parts[group, name].append(np.array([steps, values], float))

    try:
        for rows, _ in object_lines(sheet):
            kinds = defaultdict(list)
            for row in rows:
                kinds[row["kind"]].append(row)
            for start in kinds["start"]:
                check_format(path, start, log.FORMAT, "Repeat the run.")
            keep("losses", "", kinds["step"], "loss")
            keep(
                "figures",
                "step seconds",
                [x for x in kinds["step"] if not x["replayed"]],
                "seconds",
            )
            for figure, key in (_OF_EVALS | {"eval seconds": "seconds"}).items():
                keep("figures", figure, kinds["eval"], key)
            for other in {x["against"] for x in kinds["difference"]}:
                own = [x for x in kinds["difference"] if x["against"] == other]
                keep("differences", str(other), own, "mean")
    except (KeyError, TypeError, ValueError) as error:
        raise CannotJudge(f"{path} is damaged ({error!r}). Restore it.") from None
    history.notes += sheet.notes
    for (group, name), own in parts.items():
        series = Series.exact(*np.concatenate(own, axis=1))
        if name:
            getattr(history, group)[name] = series
        else:
            history.losses = series
