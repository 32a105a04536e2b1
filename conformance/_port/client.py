"""A model in a worker, as its parent drives it."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from conformance._core.contract import Array, Arrays
from conformance._core.errors import CannotJudge
from conformance._io.goldens.divergences import Divergence
from conformance._io.recipes import Recipe
from conformance._io.targets import find_target
from conformance._port.files.drops import Drops, Probe
from conformance._port.files.survey import Shape, Survey
from conformance._port.worker.effects import WatchedPoint
from conformance._port.worker.groups import named
from conformance._port.worker.layouts import Layout
from conformance._port.worker.service import PortService
from conformance._runtime.worker.service import Job
from conformance._spec.conventions import BIASED_RUNNING_VARIANCE
from conformance._training.clients import TargetClient
from conformance._training.pool import Pool

MOST_NUMBERS = 2**28


class ModelSpec(NamedTuple):
    target: str
    model: str
    python: str
    loss: str
    optimizer: str
    inputs: str


class Batches(NamedTuple):
    all: list[Arrays]
    """The first is for the evals, and each other for a step."""
    replayed: int


class PortClient(TargetClient):
    """Its worker starts at once, and `open` comes first."""

    def __init__(self, side: ModelSpec, recipe: Recipe, pool: Pool, pictures: bool) -> None:
        settings, self._progress, target = pool.settings, pool.progress, find_target(side.target)
        if side.python:
            settings = settings.with_python(target.adapter, side.python)
        job: Job = {"factory": side.model, "loss": side.loss, "optimizer": side.optimizer}
        job |= {"seed": recipe.seed, "directory": os.getcwd(), "pictures": pictures}
        functions = side.model, side.loss, side.optimizer, side.inputs
        job["path"] = [os.getcwd(), *(root for x in functions for root in _roots(x))]
        super().__init__(PortService, target, recipe, "float32", settings, pool.scratch, **job)
        self.target, self.factory, self.has_optimizer = target, side.model, bool(side.optimizer)
        self.environment: Job = {}
        self.divergences: list[str] = []

    @property
    def label(self) -> str:
        return f"{self.target.name} ({self.factory})"

    def inputs(self, factory: str) -> list[Arrays]:
        self.environment = self.environment or self.introduce()
        return list(self._do("making the inputs", "inputs", spec=factory))

    def open(self, dtype: str, batches: Batches, listed: Sequence[Divergence]) -> Survey:
        """Build the model anew."""
        self.environment = self.environment or self.introduce()
        self.setup = dataclasses.replace(self.setup, dtype=dtype)
        where = self.target.name, self.environment["versions"], self.setup.device
        biased = [
            x.line for x in listed if x.name == BIASED_RUNNING_VARIANCE and x.concerns(*where)
        ]
        given = {"batches": batches.all, "replayed": batches.replayed, "dtype": dtype}
        found = self._do("building", "open", convert=bool(biased), **given)
        survey = msgspec.convert(found, Survey)
        if survey.size > MOST_NUMBERS:
            raise CannotJudge(
                f"a replay of {self.factory} would hold {survey.size:,} numbers, over the limit of "
                f"{MOST_NUMBERS:,}. Use a smaller batch, or judge it in parts."
            )
        self.divergences = biased if survey.biased else []
        return survey

    def arrange(self, layouts: list[Layout], counted: list[int] | None, loss_apart: bool) -> None:
        """`counted` are the outputs that the default loss takes, if not all."""
        self._do("", "arrange", layouts=layouts, counted=counted, loss_apart=loss_apart)

    def read(self, names: list[str]) -> Arrays:
        return dict(self._do("reading its weights", "read", names=names))

    def unsaved(self) -> Arrays:
        """The tensors that no checkpoint carries, as the factory built them."""
        return dict(self._do("reading its tables", "unsaved"))

    def drawn(self) -> list[str]:
        """Those of them that another seed changes."""
        return list(self._do("building it again", "drawn"))

    def keep(self, **groups: Arrays) -> None:
        self._do("loading", "keep", given=named(**groups))

    def tap(self, shapes: Mapping[str, Shape]) -> Arrays:
        return dict(self._do("tapping a step", "tap", shapes=shapes))

    def cut(
        self, graph: str, stretches: Mapping[str, float], noise: float = 0.0, seed: int = 0
    ) -> Arrays:
        """Named ``<phase>:<port or tensor>``. Each set of ports needs a `graph` of its own."""
        stage = "measuring noise, layer by layer" if noise else "replaying"
        return dict(
            self._do(stage, "cut", graph=graph, stretches=stretches, noise=noise, seed=seed)
        )

    def forward(self) -> Arrays:
        return dict(self._do("trying a layout of its weights", "forward"))

    def feeding(self, points: list[str]) -> list[str]:
        """The points and weights from which these points are computed."""
        return list(self._do("tracing a difference", "feeding", points=points))

    def drops(
        self, points: list[WatchedPoint], given: Arrays, probed: bool = False
    ) -> Drops | None:
        """None if its adapter cannot choose a model's random numbers."""
        arguments = {"points": list(map(list, points)), "given": given, "probed": probed}
        found = self._do("measuring its dropout", "drops", **arguments)
        return found and msgspec.convert(found | {"points": [x.name for x in points]}, Drops)

    def follow_probe(self, index: int, probe: Probe, search: bool) -> Probe:
        """Drop the element of that draw which stands for a trusted probe's."""
        place = {"backwards": probe.backwards, "point": probe.point, "place": probe.place}
        element = None if search else probe.element
        found = self._do("", "follow_probe", index=index, element=element, **place)
        return msgspec.convert(found, Probe)

    def rates(self, names: list[str], steps: int) -> Array:
        rates: Array = self._do("following its schedule", "rates", names=names, steps=steps)
        return rates

    def probe(self, shapes: Mapping[str, Shape], step: int, noise: float = 0.0) -> Job:
        """Its optimizer's "settings" and "moves"."""
        return dict(
            self._do("probing its optimizer", "probe", shapes=shapes, step=step, noise=noise)
        )

    def save(self, path: Path) -> None:
        self._do("saving its weights", "save", path=str(path))

    def train(self, names: Mapping[str, list[str]], noise: float = 0.0, seed: int = 0) -> Arrays:
        stage = "measuring noise in training" if noise else "training"
        return dict(self._do(stage, "train", names=names, noise=noise, seed=seed))

    def against_eager(self, seed: int, noise: float = 0.0) -> Arrays:
        """Relative errors of a whole step, named ``<phase>:<port or tensor>``."""
        stage = "measuring noise in a step" if noise else "comparing its graph with its eager run"
        return dict(self._do(stage, "against_eager", seed=seed, noise=noise))

    def evidence(self) -> str:
        return str(self._do("proving its mode", "evidence"))

    def _do(self, stage: str, action: str, **arguments: object) -> Any:
        self._progress.show(f"{self.label}: {stage}")
        try:
            return self.call(stage, action, **arguments)
        except CannotJudge as error:
            raise type(error)(f"{self.target.name}: {error}") from None
        finally:
            self._progress.clear()


def _roots(factory: str) -> list[str]:
    """Where this process would find the factory's package, as pytest arranges, unless installed."""
    package = factory.partition(":")[0].partition(".")[0]
    installed = os.path.dirname(os.__file__)
    own = (Path(x).absolute() for x in sys.path if "-packages" not in x and installed not in x)
    found = (x for x in own if (x / package).is_dir() or (x / f"{package}.py").is_file())
    return list(map(str, found)) if package.isidentifier() else []
