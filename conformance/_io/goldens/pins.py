"""Pins: ``<target>.json``, a target's float32 losses on each platform."""

from pathlib import Path

import msgspec

from conformance._io.files import locked, read_json, write_json
from conformance._io.runs.run import RunInfo

FORMAT = 1


class Pin(msgspec.Struct, frozen=True):
    platform: dict[str, str]
    versions: dict[str, str]
    recipe_digest: str
    inputs_digest: str
    losses: list[float]
    eval_losses: list[float]

    @classmethod
    def of(cls, run: RunInfo) -> "Pin":
        platform, versions = (dict(sorted(x.items())) for x in (run.platform, run.versions))
        evals = [scores.loss for scores in run.evaluations]
        return cls(platform, versions, run.recipe_digest, run.inputs_digest, run.losses, evals)


class _File(msgspec.Struct):
    format: int
    pins: list[Pin]


def pin_path(folder: Path, run: RunInfo) -> Path:
    return folder / f"{run.target}.json"


def load_pin(folder: Path, run: RunInfo) -> Pin | None:
    """The entry for this run's platform."""
    return next((pin for pin in _read(pin_path(folder, run)) if pin.platform == run.platform), None)


def save_pin(folder: Path, run: RunInfo) -> None:
    """Other platforms' entries stay as they are."""
    path = pin_path(folder, run)
    with locked(folder):
        pins = [*(pin for pin in _read(path) if pin.platform != run.platform), Pin.of(run)]
        write_json(path, _File(FORMAT, sorted(pins, key=lambda pin: sorted(pin.platform.items()))))


def _read(path: Path) -> list[Pin]:
    fix = "Restore it, or delete it and pin again with --update-golden."
    return read_json(path, _File, FORMAT, fix).pins if path.exists() else []
