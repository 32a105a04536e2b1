"""Where and how workers run."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance._core.contract import Adapter
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.locations import CHECKOUT
from conformance._core.text import suggest
from conformance._io.flags import DEFAULT_TIMEOUT, LONGEST_TIMEOUT
from conformance._io.targets import all_adapters
from conformance._runtime.launcher import Launch, launched
from conformance._runtime.worker.boot import is_installed

_WORKER_BYTES = 4 * 2**30
_MOST_WORKERS = 4


@dataclass(frozen=True)
class Settings:
    pythons: Mapping[str, str]
    device: str
    threads: int
    timeout: float
    options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By adapter."""
    graphs: Path | None = None
    channels_last: bool = False
    launch: Launch | None = None
    """If set, a job's other ranks are commands that a launcher started."""
    repeatable: bool = True
    """A device runs only deterministic kernels."""

    def interpreter(self, adapter: Adapter) -> str:
        """The setting, else this interpreter if it has the framework, else tox's environment."""
        if adapter.name in self.pythons:
            return self.pythons[adapter.name]
        if is_installed(adapter.requires):
            return sys.executable
        for root in filter(None, (CHECKOUT, Path.cwd())):
            if (python := root / ".tox" / adapter.name / "bin" / "python").exists():
                return str(python)
        raise missing(adapter)

    def with_python(self, adapter: Adapter, path: str) -> "Settings":
        chosen = {adapter.name: executable(adapter.name, path)}
        return replace(self, pythons={**self.pythons, **chosen})

    def threads_for(self, ranks: int) -> int:
        """Local ranks all compute at once, so they share the cores."""
        local = ranks > 1 and not self.launch
        return max(1, min(self.threads, _cores() // ranks)) if local else self.threads

    @property
    def slots(self) -> int:
        """The workers that the cores have room for."""
        return max(1, _cores() // self.threads)

    @property
    def training_slots(self) -> int:
        """As many of those as the free memory allows."""
        import psutil

        return int(max(1, min(self.slots, psutil.virtual_memory().available // _WORKER_BYTES)))

    @property
    def workers(self) -> int:
        """That one process starts at once."""
        return min(_MOST_WORKERS, self.training_slots)


def missing(adapter: Adapter) -> Skipped:
    return Skipped(f"{adapter.requires} is not installed. {adapter.install}")


def make_settings(
    pythons: Iterable[str] = (),
    device: str = "cpu",
    threads: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    options: Iterable[str] = (),
    graphs: str | None = None,
    channels_last: bool = False,
    workers: int | None = None,
) -> Settings:
    """`workers` is how many will compute at once, if that is known. They then share all cores."""
    # Paddle's own name for CUDA would get past what makes its kernels repeatable.
    if not re.fullmatch(r"(?!gpu\b|cpu:)[a-z]\w*(:\d+)?", device, re.ASCII):
        raise CannotJudge(
            f"--device {device}: use cpu, cuda or cuda:N, or a vendor's name such as xpu:0."
        )
    if threads is None:
        inherited = os.environ.get("OMP_NUM_THREADS", "")
        threads = (inherited.isdecimal() and int(inherited)) or _default_threads(workers)
    if threads < 1 or not timeout > 0:
        raise CannotJudge("--threads and --worker-timeout must be above zero.")
    folder = Path(graphs).expanduser().absolute() if graphs else None
    chosen, timeout = _interpreters(pythons), min(timeout, LONGEST_TIMEOUT)
    return Settings(chosen, device, threads, timeout, _options(options), folder, channels_last)


def _default_threads(workers: int | None) -> int:
    import psutil

    usual = max(1, min(4, _cores() // 2))
    if not workers or launched():
        return usual
    # As in the frameworks' own defaults, a core's second hardware thread does not count.
    return max(usual, min(_cores(), psutil.cpu_count(logical=False) or _cores()) // workers)


def _options(flags: Iterable[str]) -> dict[str, dict[str, str]]:
    known = [f"{adapter.name}.{name}" for adapter in all_adapters() for name in adapter.options]
    chosen: dict[str, dict[str, str]] = {}
    for flag in flags:
        key, _, value = flag.partition("=")
        if not value:
            raise CannotJudge(f"--option {flag}: write it as ADAPTER.NAME=VALUE.")
        if key not in known:
            raise CannotJudge(f"--option {flag}: no option `{key}`. {suggest(key, known)}")
        adapter, _, name = key.partition(".")
        path = os.path.abspath(os.path.expanduser(value))
        chosen.setdefault(adapter, {})[name] = path if os.path.exists(path) else value
    return chosen


def _interpreters(flags: Iterable[str]) -> dict[str, str]:
    names = [adapter.name for adapter in all_adapters()]
    chosen = {name: os.environ.get(f"CONFORMANCE_PYTHON_{name.upper()}", "") for name in names}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not path:
            raise CannotJudge(f"--python {flag}: write it as FRAMEWORK=PATH.")
        if name not in names:
            raise CannotJudge(f"--python {flag}: no framework `{name}`. {suggest(name, names)}")
        chosen[name] = path
    return {name: executable(name, path) for name, path in chosen.items() if path}


def executable(name: str, given: str) -> str:
    path = Path(given).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(given))
    if found is None:
        raise CannotJudge(
            f"the interpreter for {name}, {given}, is not an executable. "
            f"Correct --python or CONFORMANCE_PYTHON_{name.upper()}."
        )
    # Not resolved: a virtual environment's python is a link out of it.
    return os.path.abspath(found)


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
