"""Trying a clause on a target: on one small trainer, or by replaying a recipe with a setting."""

import dataclasses
from importlib.metadata import entry_points
from typing import Any

import msgspec

from conformance._core.coverage import blunt_phases
from conformance._core.errors import Skipped
from conformance._io.recipes import Recipe
from conformance._io.targets import KnownTarget
from conformance._report.messages import describe_failure
from conformance._training.checker import Checker, every_step
from conformance._training.clients import TargetClient
from conformance._training.worker import clauses as trainer
from conformance._training.worker.clauses import ClauseService

_SGD = {"learning_rate": 0.01, "momentum": 0.9, "weight_decay": 0.01}
_ADAM = {"learning_rate": 0.001, "weight_decay": 0.01, "beta1": 0.8, "beta2": 0.9, "eps": 1e-4}
SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "batch_norm": {"model": {"classes": 10, "bn_eps": 0.01, "bn_momentum": 0.25}},
    "plain_sgd": {"optimizer": {"learning_rate": 0.01}},
    "nesterov": {"optimizer": _SGD | {"nesterov": True}},
    "dampening": {"optimizer": _SGD | {"dampening": 0.5}},
    "adam": {"optimizer": _ADAM | {"name": "adam"}},
    "adamw": {"optimizer": _ADAM | {"name": "adamw"}},
    "clip_norm": {"optimizer": _SGD | {"clip_norm": 0.5}},
    "clip_value": {"optimizer": _SGD | {"clip_value": 0.001}},
    "schedule": {"schedule": {"name": "step", "period": 1, "factor": 0.5}},
}
"""An adapter must follow each, or raise `Unavailable`."""
CLAUSES = (*trainer.CLAUSES, "operators", *SETTINGS)


def try_clause(checker: Checker, target: KnownTarget, clause: str) -> tuple[bool, str]:
    """Whether it holds, and what to say. What the adapter lacks raises `Skipped`."""
    if clause in SETTINGS:
        request = every_step(target, _recipe(clause), "float32")
        verdict = checker.judge_replay(dataclasses.replace(request, graph=False))
        if verdict.conforms and blunt_phases(verdict.coverage):
            verdict = checker.examine(request)[-1]
        fix = "Follow the setting, or raise `Unavailable` for it."
        return (
            verdict.conforms,
            "followed" if verdict.conforms else f"{fix}\n{describe_failure(verdict)}",
        )
    if clause == "operators":
        if not target.adapter.operators:
            raise Skipped("it names no `operators` modules, so the operator search passes it over.")
        return True, "`-m ops` searches them"
    status, text = _try_trainer(checker, target)[clause]
    if status == "lacking":
        raise Skipped(text)
    return status == "kept", text


def _try_trainer(checker: Checker, target: KnownTarget) -> Any:
    pool, recipe, name = checker.pool, _recipe("contract"), f"{target.name}-contract"
    settings = dataclasses.replace(pool.settings, graphs=pool.scratch / name / "graphs")
    entries = entry_points(group="conformance.adapters")
    job: dict[str, Any] = {"inputs": str(pool.inputs_folder(recipe)), "name": target.adapter.name}
    job["entry"] = next(x.module for x in entries if x.load() is target.adapter)

    def try_all() -> Any:
        with pool.occupy(1):
            client = TargetClient(
                ClauseService, target, recipe, "float32", settings, pool.scratch, **job
            )
            with pool.watching(client, f"{target.name} / contract"):
                client.wait()
                return client.call("", "try_all")

    return pool.once(name, try_all)


def _recipe(name: str) -> Recipe:
    small = {
        "name": name,
        "steps": 2,
        "model": {"classes": 10},
        "init": {"last_bn_scale": 0.1},
        "data": {"batch_size": 3, "image_size": 33},
        "optimizer": _SGD,
    }
    return msgspec.convert(small | SETTINGS.get(name, {}), Recipe)
