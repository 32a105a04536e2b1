"""A worker that keeps its workloads ready, and times them."""

import importlib
import itertools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from conformance._core.arrays import in_dtype
from conformance._core.contract import AnyBatch, Arrays, Unavailable
from conformance._runtime.worker.service import Job
from conformance._training.worker.inputs import StoredBatches, stored_weights
from conformance._training.worker.instruments import peak_bytes, release_free_memory, reset_peak
from conformance._training.worker.service import ModelService


class _Workload(NamedTuple):
    act: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None


class BenchService(ModelService):
    _workloads: dict[str, _Workload]

    def build(self, inputs: str) -> Job:
        start, dtype = time.perf_counter(), self._setup.dtype
        self._trainer = trainer = self._open_trainer()
        self._load_weights(trainer, stored_weights(inputs))
        batches = StoredBatches(inputs)

        def endless(own: Iterable[AnyBatch]) -> Callable[[], AnyBatch]:
            return itertools.cycle([in_dtype(x, dtype) for x in own]).__next__

        self._workloads = {
            "train": _Workload(trainer.train_step, endless(batches.training())),
            "eval": _Workload(
                lambda batch: trainer.evaluate(batch).loss, endless([batches.held_out()])
            ),
        }
        return {"seconds": time.perf_counter() - start}

    def first(self, workload: str) -> Job:
        return {"seconds": self._instruments.timed(*self._workloads[workload])[1]}

    def subgraph(self, inputs: Arrays, workload: str, call: Job) -> Job:
        """The results are the second call's: like those that are timed, it reuses the graph."""
        self._workloads = {}
        modules = map(importlib.import_module, self._job["operators"])
        module = next((x for x in modules if call["operator"] in x.OPERATORS), None)
        if not hasattr(module, "stage") or module is None:
            raise Unavailable("its adapter cannot stage this subgraph.")
        try:
            start = time.perf_counter()
            execute, fetch = module.stage(call)(inputs)
            self._instruments.synchronise()
            built = time.perf_counter() - start
            self._workloads[workload] = own = _Workload(lambda _: execute())
            first = self._instruments.timed(*own)[1]
            results = {name: np.asarray(x) for name, x in fetch(execute()).items()}
        except Unavailable as lack:
            if "fused" in lack.args[1:]:
                return {"absent": True}
            raise Unavailable(f"it lacks {lack.args[0]}.") from None
        return {"built": built, "seconds": first, "results": results}

    def time(self, workload: str, count: int, seconds: float) -> Job:
        """`count` calls, or fewer if `seconds` pass, but at least one."""
        samples, finite, end = list[float](), True, time.perf_counter() + seconds
        reset_peak()
        self._instruments.device_memory()
        while len(samples) < count and (not samples or time.perf_counter() < end):
            value, taken = self._instruments.timed(*self._workloads[workload])
            finite = finite and (not isinstance(value, float) or math.isfinite(value))
            samples.append(taken)
            del value
        peaks = {"host": peak_bytes(), "device": self._instruments.device_memory()}
        return {"samples": samples, "finite": finite, **peaks}

    def tidy(self) -> None:
        release_free_memory()

    def trace(self, workload: str) -> Job:
        return {"traced": self._instruments.traced(*self._workloads[workload])[2]}

    def conclude(self) -> Job:
        return {"evidence": self._trainer.evidence()}
