"""The run folder: ``run.json`` and ``tensors.npz``."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from conformance._core.contract import Array
from conformance._core.verdict import Finding, Verdict
from conformance._io.files import read_json, write_atomically, write_json
from conformance._spec.sketch import sketch

FORMAT = 1
TRAINING = ("loss", "buffers", "gradients", "updates")
EVALUATION = ("eval_loss", "eval_logits")
QUANTITIES = (*TRAINING, *EVALUATION)
STARTS = {
    "run.json": rb'{\s*"format": \d+,\s*"target": ',
    "tensors.npz": rb"PK.{28}(gradients|logits|parameters)\.npy|PK\x05\x06",
}
"""The pattern of how each file starts. A run from another's checkpoint has an empty archive."""
FILES = tuple(STARTS)
_MOST_BYTES = 2**28


class Scores(msgspec.Struct, frozen=True):
    """An evaluation after `step` training steps. The ranges follow from the run's own logits."""

    step: int
    loss: float
    top1: float
    top5: float
    top1_range: tuple[float, float]
    top5_range: tuple[float, float]


class Gap(msgspec.Struct, frozen=True):
    """A relative distance, and what is left of it after the best `scale`."""

    error: float
    scale: float
    residual: float


class Untapped(msgspec.Struct, frozen=True):
    """The tensors in which a static target's real graph differs from its tapped one."""

    step: int
    quantity: str
    gaps: dict[str, Gap]


class ReplayReport(msgspec.Struct, frozen=True):
    """What the worker measured while it replayed, or on the stable state; see `Judge`."""

    findings: list[Finding]
    conventions: dict[str, Finding]
    checked: dict[str, int]
    used: tuple[float, str]
    steps: list[int] = []
    derived: list[str] = []
    untapped: list[Untapped] = []
    cases: dict[str, dict[str, Any]] = {}
    """For reproducers, with their tensors: see `isolate`."""
    layers: dict[str, dict[str, float]] = {}
    resolutions: dict[str, dict[str, float]] = {}
    rehearsed: bool = False
    """The taps came from a second graph, so `untapped` must say how the real one compares."""
    omitted: str = ""
    """Why some of it, or all, could not be measured."""
    winograd: list[str] = []
    """The convolutions that were held to the bounds of Winograd's algorithm."""


class Usage(msgspec.Struct, frozen=True):
    train_seconds: float
    parameter_bytes: int
    memory_bytes: int
    """The worker's largest resident set after any step or eval."""


class RunInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    target: str
    recipe: str
    recipe_digest: str
    inputs_digest: str
    dtype: str
    device: str
    platform: dict[str, str]
    versions: dict[str, str]
    evidence: str
    losses: list[float]
    evaluations: list[Scores]
    state_checksum: str
    replay: ReplayReport | None = None
    graph: ReplayReport | None = None
    first_step: int = 0
    """That of the first loss."""
    usage: Usage | None = None
    parameter_differences: dict[str, float] = {}
    """From each target that it trained in step with, at the end."""
    verdicts: list[Verdict] = []
    command: str = ""
    breaches: list[Finding] = []
    """Replicas that differ, or an overflow that was mishandled."""
    model: str = "resnet50"
    """Empty for a user's own."""
    config: dict[str, Any] = {}
    """A language model's sizes."""

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, [*self.losses, *(x.loss for x in self.evaluations)]))


@dataclass(frozen=True)
class Trajectory:
    """What runs and goldens are compared by. All but the losses are sketches."""

    losses: Array
    eval_losses: Array
    parameters: Array
    """[steps + 1, parameter, sketch], starting with the initial weights."""
    gradients: Array
    buffers: Array
    logits: Array


@dataclass(frozen=True)
class Run:
    info: RunInfo
    tensors: Mapping[str, Array]

    @property
    def trajectory(self) -> Trajectory:
        return Trajectory(
            losses=np.array(self.info.losses),
            eval_losses=np.array([scores.loss for scores in self.info.evaluations]),
            parameters=self.tensors["parameters"],
            gradients=self.tensors["gradients"],
            buffers=self.tensors["buffers"],
            logits=np.array([sketch(logits) for logits in self.tensors["logits"]]),
        )


def remove_run(folder: Path) -> None:
    for name in FILES:
        (folder / name).unlink(missing_ok=True)


def save_run(run: Run, folder: Path) -> None:
    # Whatever stops this, no run.json is left beside another run's tensors.
    remove_run(folder)
    write_atomically(folder / "tensors.npz", pack(run.tensors))
    write_json(folder / "run.json", jsonable(run.info))


def load_info(folder: Path) -> RunInfo:
    return read_json(folder / "run.json", RunInfo, FORMAT, "Repeat the run.", _MOST_BYTES)


def load_run(folder: Path) -> Run:
    info = load_info(folder)
    with np.load(folder / "tensors.npz") as tensors:
        return Run(info, dict(tensors))


def pack(arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity: they become the strings "nan", "inf" and "-inf"."""
    value = msgspec.to_builtins(value)
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def perplexity(loss: float) -> float:
    return math.inf if loss > 709 else math.exp(loss)
