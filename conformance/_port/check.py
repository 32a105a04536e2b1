"""Checking a port from end to end: its inputs, the comparison, and what is written afterwards."""

import shutil
from contextlib import ExitStack, closing
from itertools import cycle, islice
from pathlib import Path

from conformance._core.contract import Arrays, Batch
from conformance._core.errors import CannotJudge
from conformance._core.verdict import word_of
from conformance._io.files import write_failure
from conformance._io.goldens.divergences import load_divergences
from conformance._io.inputs import inputs_digest, open_feed
from conformance._io.recipes import Recipe
from conformance._port.client import Batches, ModelSpec, PortClient
from conformance._port.comparison import PortComparison, PortOutcome
from conformance._port.files.batches import batches_digest, checked, read_batches
from conformance._port.files.golden import (
    golden_folder,
    load_port_golden,
    require_fresh,
    save_port_golden,
)
from conformance._port.request import PortRequest
from conformance._port.trusted import LiveModel, StoredModel
from conformance._training.goldens import check_writable, golden_root
from conformance._training.pool import Pool


def check_model(request: PortRequest, recipe: Recipe, pool: Pool) -> PortOutcome:
    request.validate(recipe)
    if pool.settings.channels_last:
        raise CannotJudge(
            "--channels-last is for built-in models. Choose your model's in its factory."
        )
    root = golden_root(request.golden_dir)
    if request.update_golden:
        check_writable(root)
    listed, folder = load_divergences(root), golden_folder(root, recipe.name, request.model)
    golden = None if request.against else load_port_golden(folder)
    own = golden.batches if golden else []
    if request.inputs_are_a_file:
        own = checked(read_batches(Path(request.inputs)), request.inputs)
    names = (golden.header.map if golden else {}) | dict(request.names)
    with ExitStack() as stack:
        mine, other = (
            side
            and stack.enter_context(
                closing(PortClient(side, recipe, pool, not (own or request.inputs)))
            )
            for side in _sides(request)
        )
        assert mine is not None
        if request.inputs and not request.inputs_are_a_file:
            # The factory may import the framework of the file in which it stands.
            source = request.inputs.rpartition(":")[0]
            beside = source == request.model.rpartition(":")[0]
            own = checked(
                (mine if beside else other or mine).inputs(request.inputs), request.inputs
            )
        batches, digest = _own_batches(recipe, own) if own else _pictures(recipe)
        if golden:
            require_fresh(folder, golden, digest)

        def compare(batches: Batches) -> PortComparison:
            survey = mine.open("float32", batches, listed)
            trusted = StoredModel(golden) if golden else LiveModel(other or mine, batches, listed)
            return PortComparison(mine, survey, trusted, recipe, names, batches, listed, not own)

        comparison = compare(batches)
        outcome = comparison.run(request.dtype)
        if request.update_golden:
            outcome.golden = save_port_golden(folder, comparison.golden(own, digest))
        if request.convert and word_of(outcome.verdicts) == "conforms":
            outcome.converted = _convert(comparison, Path(request.convert), pool.scratch)
        if own and other and (index := _first_wrong_batch(outcome, batches)):
            again = compare(batches._replace(replayed=index)).run(request.dtype, only_replay=True)
            if again.verdicts[-1].differs:
                again.verdicts[-1].notices.insert(0, f"it shows in batch {index - 1} of the inputs")
                outcome.verdicts = again.verdicts
    return outcome


def _sides(request: PortRequest) -> tuple[ModelSpec, ModelSpec | None]:
    inputs = request.functions["--inputs"]
    mine = ModelSpec(
        request.target, request.model, request.python, request.loss, request.optimizer, inputs
    )
    trusted = request.against, request.against_model, request.against_python, request.against_loss
    return mine, ModelSpec(*trusted, request.against_optimizer, inputs) if request.against else None


def _pictures(recipe: Recipe) -> tuple[Batches, str]:
    with open_feed(recipe) as feed:
        drawn = feed.held_out(), *feed.training(0, recipe.steps)
        batches = [Batch(*x)._asdict() for x in drawn]
        return Batches(batches, 1), f"{recipe.digest}-{inputs_digest({}, feed, recipe.steps)}"


def _own_batches(recipe: Recipe, own: list[Arrays]) -> tuple[Batches, str]:
    """Each is trained on. The largest is replayed, and the last serves for the evals."""
    sizes = [sum(x.size for x in batch.values()) for batch in own]
    steps = islice(cycle(own), max(recipe.steps, len(own)))
    batches = Batches([own[-1], *steps], 1 + sizes.index(max(sizes)))
    return batches, f"{recipe.digest}-{batches_digest(own)}"


def _first_wrong_batch(outcome: PortOutcome, batches: Batches) -> int:
    """The one that whole steps failed on, unless it has been replayed. Replay can place that."""
    last = outcome.verdicts[-1]
    if last.check != "precision" or not last.differs or last.against != outcome.verdicts[0].against:
        return 0
    first = last.findings[0]
    wrong = batches.all[0 if first.phase == "eval" else first.step + 1]
    index = next(i for i, x in enumerate(batches.all) if i and x is wrong)
    return 0 if wrong is batches.all[batches.replayed] else index


def _convert(comparison: PortComparison, path: Path, scratch: Path) -> str:
    comparison.save_converted(made := scratch.absolute() / "converted")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(made, path)
    except OSError as error:
        raise write_failure(path, error) from None
    return str(path)
