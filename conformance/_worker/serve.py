"""What a worker does with its job. Needs only NumPy and the framework."""

import dataclasses
import gc
import importlib
import importlib.util
import json
import platform
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from conformance._core.axes import AUTOCAST
from conformance._core.contract import Refused, Setup, Trainer, Unavailable
from conformance._worker.machine import describe_driver

Job = dict[str, Any]
OUTCOME = "outcome.json"


def serve(job: Job, folder: Path) -> None:
    def progress(text: str) -> None:
        with (folder / "progress.txt").open("a", encoding="utf-8") as file:
            print(text, file=file)

    def perform() -> Job:
        progress(f"importing {job['requires']}")
        if not is_installed(job["requires"]):
            return {"missing": job["requires"]}
        if "entry" in job:
            from conformance._worker.clauses import try_clauses

            return {"result": try_clauses(job, progress)}
        adapter = import_adapter(job)
        if "modes" in job:
            probe = {
                mode: outcome_of(describe_mode, adapter, mode, job["device"])
                for mode in job["modes"]
            }
            return {"result": probe}
        return _train(adapter, job, folder, progress)

    finish(folder, outcome_of(perform))


def finish(folder: Path, outcome: Job, announce: Callable[[], None] = lambda: None) -> None:
    """Wait to be killed: frameworks shut down slowly, and a rank that left would fail the rest."""
    sys.stdout.flush()
    sys.stderr.flush()
    partial = folder / "outcome.partial"
    partial.write_text(json.dumps(outcome), encoding="utf-8")
    partial.replace(folder / OUTCOME)
    announce()
    threading.Event().wait()


def open_trainer(adapter: Any, job: Job) -> Trainer:
    from conformance._worker.trainers.monitored import MonitoredTrainer

    setup, trainer = read_setup(job), open_ranks(adapter, job)
    watched = job.get("others") or setup.precision in AUTOCAST
    return MonitoredTrainer(trainer, setup, job["static"]) if watched else trainer


def open_ranks(adapter: Any, job: Job) -> Trainer:
    """With several ranks, this one leads them."""
    from conformance._worker.channel import Channel
    from conformance._worker.trainers.parallel import ParallelTrainer
    from conformance._worker.trainers.strict import StrictTrainer

    setup, others = read_setup(job), [Channel.inherited(x) for x in job.get("others", ())]
    for channel in others:
        channel.send({key: job[key] for key in ("setup", "static")}, {})
    trainer = StrictTrainer(adapter.build(setup, **job.get("options", {})), job["static"])
    if setup.precision in AUTOCAST and not hasattr(trainer, "loss_scale"):
        raise Refused(f"the adapter declares {setup.precision}, so its trainer needs `loss_scale`.")
    return cast(Trainer, ParallelTrainer(trainer, others) if others else trainer)


def import_adapter(job: Job) -> Any:
    with _importing():
        return importlib.import_module(job["module"])


@contextmanager
def _importing() -> Iterator[None]:
    """Without the garbage collector, which would take a fifth of a framework's import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def is_installed(module: str) -> bool:
    """A mere folder of that name does not count."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


def read_setup(job: Job) -> Setup:
    return Setup(**job["setup"] | {"schedule": tuple(job["setup"]["schedule"])})


def load_inputs(folder: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights and the batches."""
    import numpy as np

    with np.load(Path(folder, "weights.npz")) as own, np.load(Path(folder, "batches.npz")) as data:
        return dict(own), dict(data)


def load_weights(trainer: Trainer, weights: Mapping[str, Any], dtype: str) -> None:
    trainer.load(weights, {})
    if (found := trainer.read("conv1.weight").dtype) != dtype:
        raise Refused(f"the model was built in {found}, not in {dtype}.")


def outcome_of(action: Callable[..., Job], *arguments: Any) -> Job:
    try:
        return action(*arguments)
    except Unavailable as reason:
        return {"unavailable": str(reason)}
    except Refused as reason:
        return {"refused": str(reason)}
    except Exception as error:
        traceback.print_exc()
        first_line = next(iter(str(error).strip().splitlines()), "")
        return {"raised": f"{type(error).__name__}: {first_line}"}


def describe_mode(adapter: Any, mode: str, device: str) -> Job:
    import numpy as np

    with _importing():
        found = dataclasses.asdict(adapter.environment(mode, device))
    found["versions"] |= {"numpy": np.__version__, "python": platform.python_version()}
    found["versions"] |= describe_driver(device)
    return {"result": found}


def _train(adapter: Any, job: Job, folder: Path, progress: Callable[[str], None]) -> Job:
    import numpy as np

    from conformance._worker.record import record

    setup = read_setup(job)
    environment = describe_mode(adapter, setup.mode, setup.device)["result"]
    progress("building")
    trainer = open_trainer(adapter, job)
    weights, batches = load_inputs(job["inputs"])
    load_weights(trainer, weights, setup.dtype)
    del weights
    replayer = None
    if job["replay"]:
        from conformance._worker.replay.replayer import Replayer

        replayer = Replayer(trainer, setup, job["static"], job["replay"], progress)
    with np.errstate(all="ignore"):
        numbers, tensors = record(trainer, replayer, batches, setup.dtype, progress)
        if job["graph"] and not (replayer and replayer.has_placed_a_fault):
            from conformance._worker.graph.step import check_graph

            (steps, size), eval_size = batches["labels"].shape, len(batches["eval_labels"])
            own = job["graph"] | {"sizes": (size, eval_size), "progress": progress}
            numbers["graph"] = check_graph(trainer, setup, None if replayer else steps, **own)
    if replayer:
        numbers["replay"], cases = replayer.report()
        tensors |= cases
    np.savez(folder / "tensors.npz", **tensors)  # type: ignore[arg-type]
    return {"result": environment | numbers}
