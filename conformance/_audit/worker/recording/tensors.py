"""A script's parameters and buffers as whole arrays, in the trusted command's layout."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.recording import weights
from conformance._audit.worker.recording.places import Place, find_places, is_constant
from conformance._audit.worker.recording.record import WIDE, Step, padded, sketch
from conformance._audit.worker.recording.weights import Handover, Held, Model
from conformance._audit.worker.sites import STATISTICS, Names
from conformance._core.contract import Array
from conformance._core.controls import Controls, RankControls
from conformance._core.errors import CannotJudge
from conformance._core.text import some

Read = Callable[[Any], Any]


class ModelTensors:
    def __init__(self, audit: Audit, framework: str) -> None:
        self._audit, self._watcher = audit, audit.watchers[-1]
        self.names = Names([self._watcher], lambda: (framework,))
        controls: Any = getattr(self._watcher, "controls", None)
        self.controls: Controls = controls
        self.ranks = controls if isinstance(controls, RankControls) else None
        self.trained: dict[str, Any] = {}
        self.all: dict[str, Any] = {}
        self.paired: Callable[[str], str | None] = lambda path: path
        """From a module's path to the trusted command's."""
        self._transposed: set[int] = set()
        self._places: dict[str, Place] = {}
        """Only if the script has split the model by hand, or into stages."""

    def survey(self, step: Step) -> None:
        """At the start of a step."""
        self.all = self._find()
        self.trained = {k: x for k, x in self.all.items() if self._watcher.is_trained(x)}
        for name, x in self.trained.items():
            step.sizes[name] = math.prod(x.shape)
            step.sharing[name] = self.ranks.sharing(x) if self.ranks else ""
            if self._audit.ranks > 1 and (values := self._watcher.read(x)).size:
                step.constant += [name] if is_constant(values) else []
        for name, x in self.all.items():
            if self.ranks and (mesh := self.ranks.mesh(x)):
                step.meshes[name] = mesh
            if self.ranks and (shard := self.ranks.shard(x)):
                step.starts[name] = list(shard[1])

    def _find(self) -> dict[str, Any]:
        self.names.refresh(every_model=True)
        tensors = {k: x for k, x in self.names.tensors.items() if math.prod(x.shape)}
        if modules := getattr(self._watcher, "modules", None):
            linear = filter(modules.is_transposed, self.names.modules)
            self._transposed = {id(self._watcher.tensors(x).get("weight")) for x in linear}
        if not self.ranks:
            return tensors
        self.ranks.survey()
        # An optimizer's shard is listed again while the model holds its gathered copy.
        first: dict[int, tuple[str, Any]] = {}
        for name, x in tensors.items():
            first.setdefault(id(own := self.ranks.lasting(x)), (name, own))
        return dict(first.values())

    def arrays(self, read: Read, tensors: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
        return ((name, self.placed(name, x)) for name, x in self._as_declared(read, tensors))

    def _as_declared(self, read: Read, tensors: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
        for name, x in tensors.items():
            if (values := read(x)) is not None:
                shard = self.ranks.shard(x, read == self._watcher.gradient) if self.ranks else None
                yield name, padded(np.asarray(values), shard)

    def placed(self, name: str, values: Array) -> Array:
        """From the shape that the script knows it by."""
        values = self._turned(name, values)
        return self._places[name].padded(values) if name in self._places else values

    def _turned(self, name: str, values: Array) -> Array:
        return values.T if id(self.all[name]) in self._transposed else values

    def hand_over(self, handover: Handover, step: Step, folder: Path) -> None:
        """Save the weights in `folder`, or take those of the handover's source."""
        audit, mine = self._audit, self._model()
        step.start = {k: sketch(x.values, WIDE) for k, x in mine.items()}
        if not handover.source:
            if handover.saves:
                weights.save_weights(folder, audit.rank, step.number, mine)
            return
        if handover.ranks not in (1, audit.ranks):
            raise CannotJudge(
                f"the trusted run has {handover.ranks} ranks, and the script {audit.ranks}. It "
                "must have as many, or be one process."
            )
        rank, number = audit.rank if handover.ranks > 1 else 0, step.number - handover.first
        if not (theirs := weights.load_weights(Path(handover.source), rank, number)):
            return
        places = self._pair(mine, theirs, is_whole=handover.ranks == audit.ranks)
        step.aliases = {k: x.name for k, x in places.items()}
        random = np.random.default_rng([handover.seed, step.number])
        for name, place in places.items():
            other = theirs[place.name]
            if "buffer" not in (mine[name].role, other.role):
                values = place.part(handover.moved(other, random))
                self.controls.write(self.all[name], self._turned(name, values))
            elif not number and not _alike(mine[name].values, place.part(other.values)):
                step.other_buffers.append(name)
        if handover.ranks < audit.ranks:
            self._enter_places(step, places)
        trained = {k: x for k, x in step.aliases.items() if theirs[x].role == "trained"}
        self.paired = weights.module_pairs(trained, weights.names_of(theirs, "trained"))
        if lone := [k for k, x in mine.items() if x.role == "frozen" and k not in places]:
            audit.note(f"not in the trusted command, so left as they were: {some(lone, 3)}")
        if handover.reseed:
            self.controls.seed(int(random.integers(2**31)) + (handover.noise < 0))
            step.reseeded = True

    def is_buffer(self, name: str) -> bool:
        """Paddle keeps batch norm's statistics as parameters."""
        is_weight = self.controls.is_parameter(self.all[name])
        return name not in self.trained and (name.endswith(STATISTICS) or not is_weight)

    def _model(self) -> Model:
        optimized = self._watcher.optimized()
        if optimized is None and self._audit.site().constructing:
            raise CannotJudge(
                "it trains inside a constructor and has no optimizer, so the start of its first "
                "step cannot be told. Move the training out of `__init__`."
            )
        used, found = {*map(id, self.trained.values() if optimized is None else optimized)}, {}
        for name, values in self._as_declared(self._watcher.read, self.all):
            tensor, is_trained = self.all[name], name in self.trained
            role = "buffer" if self.is_buffer(name) else "frozen"
            role = "trained" if is_trained and id(tensor) in used else role
            found[name] = Held(self._turned(name, values), role)
        return found

    def _pair(self, mine: Model, theirs: Model, is_whole: bool) -> dict[str, Place]:
        """Parts are placed once, since only the initial values may be the trusted ones."""
        if self._places:
            return {k: x for k, x in self._places.items() if k in mine}
        try:
            aliases, by_order = weights.match(mine, theirs)
        except CannotJudge:
            if is_whole:
                raise
            self._places = find_places(mine, theirs, self._audit.rank, self._audit.ranks)
            return self._places
        if by_order:
            self._audit.note("the parameters have other names, so they were paired by order")
        return {k: Place(x, theirs[x].values.shape) for k, x in aliases.items()}

    def _enter_places(self, step: Step, places: Mapping[str, Place]) -> None:
        for name, place in ((k, x) for k, x in places.items() if k in self.trained):
            step.sizes[name] = math.prod(place.shape)
            step.held[name] = self._watcher.read(self.trained[name]).size
            if place.indices is not None:
                step.starts[name] = [*step.starts.get(name, ()), int(place.indices.min())]
                step.guessed += [name] if place.is_guess else []


def _alike(mine: Array, theirs: Array) -> bool:
    return np.allclose(mine, theirs, rtol=1e-5, atol=1e-8, equal_nan=True)
