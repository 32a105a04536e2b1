"""Opening a side of a comparison: a run, a recipe's golden, or a loss log."""

import zipfile
from pathlib import Path

import numpy as np

from conformance._compare.outcome import GoldenLosses, Side
from conformance._core.arrays import MeanDifference
from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._core.verdict import Verdict
from conformance._io.goldens import golden
from conformance._io.inputs import golden_part
from conformance._io.logs import read_loss_log
from conformance._io.logs.history import History
from conformance._io.logs.runs import run_folder, run_history
from conformance._io.logs.steps import Series
from conformance._io.recipes import BUILT_IN, FOR_DATA, load_recipe
from conformance._io.runs import checkpoint
from conformance._io.runs.run import load_info, load_run
from conformance._spec.models import find_model
from conformance._training.checker import Checker
from conformance._training.goldens import split_folder


def open_side(checker: Checker, source: str, loss: str, by_order: bool, pattern: str) -> Side:
    path, names = Path(source), [*BUILT_IN, *FOR_DATA]
    if folder := run_folder(path):
        info = load_info(folder) if (folder / "run.json").exists() else None
        return Side(run_history(folder, info), folder, info)
    if (source in names and not path.is_file()) or path.suffix == ".toml" or _golden_file(path):
        golden_losses = open_golden(checker, source)
        losses = Series.exact(np.arange(len(golden_losses.losses[()])), golden_losses.losses[()])
        return Side(
            History(source, f"the golden of {golden_losses.name}", losses),
            golden_losses=golden_losses,
        )
    if not path.exists():
        raise CannotJudge(f"`{source}` is neither a file nor a recipe. {suggest(source, names)}")
    if runs := [x for x in path.glob("*") if run_folder(x) == x]:
        if len(runs) > 1:
            raise CannotJudge(f"{path} holds several runs. Name one, such as {min(runs)}.")
        return open_side(checker, str(runs[0]), loss, by_order, pattern)
    return Side(read_loss_log(path, loss, by_order, pattern))


def open_golden(checker: Checker, source: str) -> GoldenLosses:
    """From a recipe, or straight from a golden's folder, which needs none of the recipe's data."""
    recipe, path = None, None if source in BUILT_IN else _golden_file(Path(source))
    if path is None:
        if source in FOR_DATA:
            raise CannotJudge(f"`{source}` has no shipped golden. Name the folder of your own.")
        recipe = golden_part(load_recipe(source))[0]
        path = checker.store.path(recipe)
        if checker.store.has_golden(recipe) and not path.exists():
            raise CannotJudge(f"there is no {path}. Run the suite on it with --update-golden.")
        checker.store.golden(recipe)
    digests, losses, bounds = golden.load_losses(path)
    return GoldenLosses(path.resolve().parent.name, digests, losses, bounds, recipe)


def implied_golden(checker: Checker, a: Side, b: Side) -> GoldenLosses | None:
    """Two runs say themselves which recipe they are of."""
    if not a.info or not b.info:
        return None
    folder = split_folder(checker.store.root / a.info.recipe, a.info.platform)
    if not _golden_file(folder):
        return None
    digests = golden.load_losses(folder / golden.FILE_NAME)[0]
    if any((x.recipe_digest, x.inputs_digest) != digests for x in (a.info, b.info)):
        return None
    built_in = a.info.recipe in BUILT_IN and load_recipe(a.info.recipe).digest == digests[0]
    return open_golden(checker, a.info.recipe if built_in else str(folder))


def own_verdicts(checker: Checker, side: Side, golden_losses: GoldenLosses | None) -> list[Verdict]:
    """What a run was found to be. With the recipe at hand, its tensors meet the golden anew."""
    if side.info and side.folder:
        info, recipe = side.info, golden_losses and golden_losses.recipe
        side.verdicts = list(info.verdicts)
        whole = recipe and [scores.step for scores in info.evaluations] == [0, recipe.steps]
        if recipe and whole and not info.first_step and (side.folder / "tensors.npz").exists():
            try:
                anew = checker.judge_golden(load_run(side.folder), recipe)
            except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
                raise CannotJudge(f"{side.folder} is damaged ({error}). Repeat the run.") from None
            side.verdicts = [*(x for x in info.verdicts if x.check != anew.check), anew]
    return side.verdicts


def _golden_file(path: Path) -> Path | None:
    file = path if path.name == golden.FILE_NAME else path / golden.FILE_NAME
    return file if file.is_file() else None


def parameter_difference(a: Side, b: Side) -> Series | None:
    """As recorded, if they trained in step; or else from checkpoints of the same step."""
    if b.folder and a.folder != b.folder:
        mine = a.history.differences.get(b.info.target if b.info else b.folder.name)
        theirs = b.history.differences.values()
        if mine and any(np.array_equal(mine.values, x.values, equal_nan=True) for x in theirs):
            return mine
    paths = [side.folder / checkpoint.FILE_NAME for side in (a, b) if side.folder]
    if len(paths) < 2 or not all(path.exists() for path in paths):
        return None
    headers = [checkpoint.load_header(path) for path in paths]
    if len({(x.state.step, x.settings["model.name"]) for x in headers}) > 1:
        return None
    first, second = (
        checkpoint.load_tensors(*x)[0]["value"] for x in zip(paths, headers, strict=True)
    )
    if {k: x.shape for k, x in first.items()} != {k: x.shape for k, x in second.items()}:
        return None
    gap, buffers = MeanDifference(), find_model(headers[0].settings["model.name"]).buffers
    gap.add(first, second, [name for name in first if name not in buffers])
    return Series.exact([headers[0].state.step], [gap.value])
