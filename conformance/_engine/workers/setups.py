"""What a worker is told to build, and the platform that its results then belong to."""

import dataclasses
import hashlib
from pathlib import Path

from conformance._core.axes import as_platform, axes_of
from conformance._core.contract import Setup
from conformance._core.errors import Skipped
from conformance._engine.workers.settings import Settings
from conformance._io.files import write_failure
from conformance._io.inputs import make_setup
from conformance._io.recipes import Recipe
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._worker.machine import describe_platform
from conformance._worker.service import Job

_BLOCK_BYTES = 2**20


def setup_for(target: KnownTarget, recipe: Recipe, dtype: str, settings: Settings) -> Setup:
    device = "cpu" if target is REFERENCE else settings.device
    threads = settings.threads_for(processes(target, recipe))
    setup = make_setup(recipe, mode=target.spec.mode, dtype=dtype, device=device, threads=threads)
    channels_last = settings.channels_last and target is not REFERENCE
    repeatable = settings.repeatable or device == "cpu"
    setup = dataclasses.replace(setup, channels_last=channels_last, repeatable=repeatable)
    if setup.model not in target.adapter.models:
        raise Skipped(f"the {target.adapter.name} adapter lacks the model `{setup.model}`.")
    for axis in (x for x in axes_of(setup) if x not in target.adapter.axes):
        raise Skipped(f"the {target.adapter.name} adapter lacks the axis `{axis}`.")
    graphs = ""
    if settings.graphs and target.spec.static:
        folder = settings.graphs / target.name / f"{recipe.name}-{dtype}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_failure(folder, error) from None
        graphs = str(folder)
    options = dict(settings.options.get(target.adapter.name, {}))
    return dataclasses.replace(setup, options=options, graph_folder=graphs)


def processes(target: KnownTarget, recipe: Recipe) -> int:
    """The reference works out all ranks' shards in one."""
    return 1 if target is REFERENCE else recipe.parallel.ranks


def training_job(target: KnownTarget, recipe: Recipe, setup: Setup) -> Job:
    return {
        "target": target.name,
        "mode": setup.mode,
        "device": setup.device,
        "setup": dataclasses.asdict(setup),
        "static": target.spec.static,
        "ranks": processes(target, recipe),
    }


def platform_of(setup: Setup) -> dict[str, str]:
    """An option may change the kernels, so each has a pin of its own. A file counts by content."""
    options = {f"option {name}": _identity(value) for name, value in setup.options.items()}
    machine = describe_platform(setup.device, setup.threads, setup.precision or setup.dtype)
    machine |= {} if setup.repeatable else {"deterministic": "no"}
    return machine | as_platform(setup.ranks, setup.accumulation, setup.channels_last) | options


def _identity(value: str) -> str:
    path, digest = Path(value), hashlib.sha256()
    if not path.is_absolute():
        return value
    for file in filter(Path.is_file, [path, *sorted(path.glob("*"))]):
        with file.open("rb") as content:
            while block := content.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()[:16]
