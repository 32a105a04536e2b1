"""Finding a model's layers, by watching it run, and those that draw random numbers."""

import math
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from conformance._core.contract import IMAGES, Arrays, Refused
from conformance._port.worker.draws import SteeredDraws, random_state
from conformance._port.worker.points import floats, named_floats
from conformance._port.worker.runner import PassResults, Runner
from conformance._port.worker.variances import Variances

_REPEATS_WITHIN = 1e-3


class _Watch:
    """A layer is a module that calls no other."""

    def __init__(self, runner: Runner, variances: Variances | None, spec: str) -> None:
        self._runner, self._model, self._variances = runner, runner.model, variances
        self._spec = spec
        self.calls: list[dict[str, Any]] = []
        self.containers: set[str] = set()
        self.random: list[str] = []
        self.outputs: dict[str, list[int]] | None = None
        """By path, without the model's own loss."""
        self.own_loss = False
        self._open: list[dict[str, Any]] = []
        self._state = random_state(self._model)

    def run(self, batch: Arrays, training: bool) -> PassResults:
        self._rows = len(batch[IMAGES]) if self._runner.task.pictures else 0
        with ExitStack() as hooks:
            for name in self._model.modules:
                watchers = partial(self._before, name), partial(self._after, name)
                hooks.callback(self._model.hook(name, *watchers))
            return self._runner.whole(batch, training, eager=True)

    def _before(self, name: str, arguments: Any) -> Any:
        if self.outputs is not None:
            raise Refused(
                f"your model {self._spec} runs {name} again after its forward pass. Use the "
                "framework's own activation checkpointing, or build it without."
            )
        self._note_draws()
        self.containers.update(call["layer"] for call in self._open[-1:])
        self._open.append({"layer": name, "inputs": self._shapes(arguments)})
        for x in floats(self._model, arguments)[:1] if self._variances else ():
            self._variances.see(name, x)  # type: ignore[union-attr]
        return arguments

    def _after(self, name: str, arguments: Any, result: Any) -> Any:
        self._note_draws()
        self.calls.append(self._open.pop() | {"outputs": self._shapes(result)})
        if not self._open:
            self._note_outputs(result)
        return result

    def _note_outputs(self, result: Any) -> None:
        task, named = self._runner.task, named_floats(self._model, result)
        own = task.own_losses(result, named)
        self.outputs = {k: list(map(int, x.shape)) for k, x in named.items() if k not in own}
        self.own_loss, shapes = bool(own), list(self.outputs.values())
        as_logits = task.pictures and not (own or task.function)
        if not named or (as_logits and any(x[:1] != [self._rows] for x in shapes)):
            found = f"tensors of {shapes}" if shapes else type(result).__name__
            fix = "Return float tensors, such as logits or a loss."
            if as_logits:
                found += f" for {self._rows} images"
                fix = "Return float tensors with a row for each image, or give your --loss."
            raise Refused(f"your model {self._spec} returned {found}. {fix}")

    def _shapes(self, value: Any) -> list[list[int]]:
        return [list(map(int, x.shape)) for x in floats(self._model, value)]

    def _note_draws(self) -> None:
        state, self._state = self._state, random_state(self._model)
        if state != self._state and self._open:
            self.random.append(self._open[-1]["layer"])


def _drawing_modules(runner: Runner, batch: Arrays) -> list[str]:
    """Those that are seen to ask for random numbers, which not every generator's state shows.

    A model that fails when it is steered says so when its dropout is measured.
    """
    draws = SteeredDraws(runner.model)
    with suppress(Exception), draws.answering(), draws.following():
        runner.whole(batch, True, eager=True)
    return [module for module, _ in draws.made if module in runner.model.modules]


def _keep_in_eval(runner: Runner, drawing: list[str], spec: str) -> None:
    for name in (x for x in drawing if x in runner.kept_in_eval):
        raise Refused(
            f"in your model {spec}, {name or 'the top-level forward'} draws random numbers "
            "even when it is not training. Make that depend on `self.training`."
        )
    runner.kept_in_eval.update(drawing)


def survey(runner: Runner, variances: Variances, batch: Arrays, spec: str) -> dict[str, Any]:
    """As `conformance._port.files.survey.Survey` has it. The model is left as it was."""
    model = runner.model
    # Lazy layers draw their weights in their first call.
    _Watch(runner, None, spec).run(batch, False)
    treatments = model.treatments()
    buffers = {name: model.read(name).copy() for name, x in treatments.items() if x == "buffer"}
    modules = {
        name: {"kind": type(module).__name__, "settings": plain(model.settings(module))}
        for name, module in model.modules.items()
    }
    # At a rate of 1 nothing is drawn, so the plain cases go by name.
    for name, module in model.modules.items():
        if "Dropout" in type(module).__name__ and getattr(module, "p", None):
            runner.kept_in_eval.add(name)
    while hasattr(model, "steered") and (drawing := _drawing_modules(runner, batch)):
        _keep_in_eval(runner, drawing, spec)
    model.load(buffers)
    while True:
        model.rewind()
        variances.start()
        watch = _Watch(runner, variances, spec)
        loss, _, trained = watch.run(batch, True)
        variances.conclude()
        model.load(buffers)
        if not watch.random:
            break
        _keep_in_eval(runner, watch.random, spec)
    model.rewind()
    again = runner.whole(batch, True, eager=True).loss
    model.load(buffers)
    if abs(again - loss) > _REPEATS_WITHIN * abs(loss):
        raise Refused(
            f"your model {spec} gives a loss of {loss:.6g} and then {again:.6g} for one batch. "
            "Take out the randomness or the state that does this."
        )
    calls = [call for call in watch.calls if call["layer"] not in watch.containers]
    called = {call["layer"] for call in watch.calls}
    return {
        "calls": calls,
        "outputs": list((watch.outputs or {}).values()),
        "output_names": list(watch.outputs or {}),
        "loss": "own" if watch.own_loss else "given" if runner.task.function else "",
        "tied": getattr(model, "tied", dict)(),
        "recomputes": getattr(model, "recomputes", False),
        "modules": modules,
        "tensors": {
            name: {"shape": model.read(name).shape, "treatment": x, "used": name in trained}
            for name, x in treatments.items()
        },
        "random": [name for name in model.modules if name in runner.kept_in_eval & called],
        "biased": list(variances.biased),
    }


def plain(settings: dict[str, Any]) -> dict[str, str | float | list[float]]:
    """Numbers and words. Equal numbers for each axis count as one."""
    found: dict[str, str | float | list[float]] = {}
    for name, value in settings.items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        if isinstance(value, str):
            found[name] = value
        elif items and all(isinstance(x, int | float) and math.isfinite(x) for x in items):
            found[name] = float(items[0]) if len(set(items)) == 1 else list(map(float, items))
    return found
