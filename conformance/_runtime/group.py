"""The processes that do one job: a worker, or one for each rank. They end together."""

import contextlib
import importlib.util
import json
import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Iterable
from pathlib import Path

from conformance._core.contract import Adapter
from conformance._core.errors import CannotJudge
from conformance._core.locations import PACKAGE
from conformance._runtime import launcher, rendezvous
from conformance._runtime.settings import Settings
from conformance._runtime.worker.channel import load_message
from conformance._runtime.worker.forks import LOG
from conformance._runtime.worker.replica import OUTCOME, ReplicaService
from conformance._runtime.worker.service import Job

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_HUNG_UP = select.POLLHUP | getattr(select, "POLLRDHUP", 0)
_NOTICE_MILLISECONDS = 200
_EXIT_SECONDS = 10


class ProcessGroup:
    """`job["ranks"]` of them. Raises `OSError` if the interpreter does not start."""

    def __init__(self, adapter: Adapter, job: Job, folder: Path, settings: Settings) -> None:
        self._adapter, self._folder, self._settings = adapter, folder, settings
        self._ranks = job.get("ranks", 1)
        self.processes: list[subprocess.Popen[bytes]] = []
        self._links: list[socket.socket] = []
        """Rank 0's connection to each other rank. A rank that fails closes its end."""
        self._fault: Job | None = None
        self._killed, self._lock = False, threading.RLock()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        try:
            self._start_all(job)
        except BaseException:
            self.close()
            raise
        if self._links:
            self._watcher.start()

    def fault(self) -> Job | None:
        """If the job failed because a rank did: that rank's outcome.

        For a launched rank other than 0, the job is done when rank 0 has gone.
        """
        with self._lock:
            if self._links and not self._killed and self._fault is None:
                # If a launched rank waited, rank 0's giving up would pass for a proper end.
                launch = self._settings.launch
                lost = self._lost(0 if launch and launch.rank else _NOTICE_MILLISECONDS)
                self._fault = self._blame(lost) if lost else None
            return self._fault

    def kill(self) -> None:
        """Any thread may call this. A group holds the worker's own children, such as compilers."""
        with self._lock:
            for process in () if self._killed else self.processes:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            self._killed = True

    def close(self) -> None:
        self.kill()
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        if self._watcher.is_alive():
            self._watcher.join()
        with contextlib.ExitStack() as stack:
            for process in self.processes:
                stack.enter_context(process)
            for link in self._links:
                stack.enter_context(link)

    def _start_all(self, job: Job) -> None:
        launch, timeout = self._settings.launch, self._settings.timeout
        if self._ranks == 1:
            self._start(job, self._folder, {})
        elif launch:
            own = {x: os.environ[x] for x in launcher.RANK_VARIABLES if x in os.environ}
            if launch.rank:
                self._links = [rendezvous.join(launch, job["target"], timeout)]
                job = job | {"service": ReplicaService, "leader": self._links[0].fileno()}
            else:
                self._links = rendezvous.gather(launch, job["target"], timeout)
                job = job | {"others": [x.fileno() for x in self._links]}
            self._start(job, self._folder, own)
        elif launcher.launched():
            raise CannotJudge(
                "a launcher's rank variables are set, and only `conformance run` can be spread "
                "by one. Use that, or unset WORLD_SIZE and PADDLE_TRAINERS_NUM to run them here."
            )
        else:
            self._start_local(job)

    def _start_local(self, job: Job) -> None:
        variables = launcher.local_variables(self._ranks)
        with contextlib.ExitStack() as stack:
            pairs = [socket.socketpair() for _ in variables[1:]]
            self._links = [mine for mine, _ in pairs]
            ends = [stack.enter_context(theirs).fileno() for _, theirs in pairs]
            others = [link.fileno() for link in self._links]
            self._start(job | {"others": others}, self._folder, variables[0])
            for rank, end in enumerate(ends, 1):
                setup = job["setup"] | {"device": launcher.device_of(job["setup"]["device"], rank)}
                folder = rank_folder(self._folder, rank)
                folder.mkdir(exist_ok=True)
                own = {"service": ReplicaService, "setup": setup, "leader": end}
                self._start(own, folder, variables[rank])

    def _start(self, job: Job, folder: Path, variables: dict[str, str]) -> None:
        adapter, python = self._adapter, self._settings.interpreter(self._adapter)
        modules = ("conformance", adapter.module, job.get("entry", ""), *adapter.operators)
        job = job | {"module": adapter.module, "requires": adapter.requires}
        arguments = write_job(job, modules, folder)
        descriptors = [job[key] for key in ("channel", "leader") if key in job]
        with (folder / LOG).open("wb") as log:
            process = subprocess.Popen(
                [python, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=worker_environment(job.get("setup", {}), self._settings) | variables,
                pass_fds=[*descriptors, *job.get("others", ())],
                start_new_session=True,
            )
        self.processes.append(process)

    def _watch(self) -> None:
        """The others would wait for a lost rank in their next collective."""
        self._lost(None)
        self.fault()
        self.kill()

    def _lost(self, milliseconds: int | None) -> list[int]:
        poller = select.poll()
        for link in self._links:
            poller.register(link, _HUNG_UP)
        ended = dict(poller.poll(milliseconds))
        return [rank for rank, link in enumerate(self._links, 1) if link.fileno() in ended]

    def _blame(self, lost: list[int]) -> Job:
        """A rank that raises stays until it is killed, so only a death can make the others fail."""
        if launch := self._settings.launch:
            if launch.rank:
                own = self._folder / OUTCOME
                return dict(load_message(own)) if own.exists() else {"result": None}
            return {"died": "has ended. Its own command's output says why.", "rank": lost[0]}
        outcomes = {rank: rank_folder(self._folder, rank) / OUTCOME for rank in lost}
        for rank in (x for x in lost if not outcomes[x].exists()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.processes[rank].wait(_EXIT_SECONDS)
        statuses = ((process.poll(), rank) for rank, process in enumerate(self.processes))
        # Some frameworks abort when they lose a peer.
        if dead := [(x == -signal.SIGABRT, rank, x) for x, rank in statuses if x is not None]:
            _, rank, status = min(dead)
            return {"died": describe_ending(status), "rank": rank}
        path = outcomes[lost[0]]
        outcome = load_message(path) if path.exists() else {"died": "went silent."}
        return dict(outcome, rank=lost[0])


def write_job(job: Job, modules: Iterable[str], folder: Path) -> list[str]:
    """Returns the arguments with which an interpreter does it. It may import `modules`."""
    packages = {name: _location(name) for name in (x.split(".")[0] for x in modules if x)}
    service = f"{job['service'].__module__}:{job['service'].__name__}"
    text = json.dumps(job | {"packages": packages, "service": service})
    (folder / "job.json").write_text(text, encoding="utf-8")
    return [str(PACKAGE / "_runtime" / "worker" / "boot.py"), str(folder)]


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}" if rank else folder


def describe_ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL). If nobody killed it, it ran out of memory."
    if status == -signal.SIGTERM:
        return "was killed (SIGTERM)."
    if status < 0:
        return f"crashed with {signal.Signals(-status).name}."
    return f"crashed: it exited with status {status} and no result."


def worker_environment(setup: Job, settings: Settings) -> dict[str, str]:
    # Under someone else's rank variables, OneFlow's import would wait for the other ranks.
    found = {name: x for name, x in os.environ.items() if name not in launcher.RANK_VARIABLES}
    # pytest changes this for each test, and an import is shared only if all variables are equal.
    found.pop("PYTEST_CURRENT_TEST", None)
    found |= dict.fromkeys(_THREAD_VARIABLES, str(setup.get("threads", settings.threads)))
    found |= {"NVIDIA_TF32_OVERRIDE": "0", "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    if setup.get("precision") == "tf32":
        del found["NVIDIA_TF32_OVERRIDE"]
    # With an arena for each of an executor's threads, glibc keeps gigabytes that were freed.
    found.setdefault("MALLOC_ARENA_MAX", "1")
    if "PYTHONPATH" in found:
        entries = found["PYTHONPATH"].split(os.pathsep)
        found["PYTHONPATH"] = os.pathsep.join(os.path.abspath(x) for x in entries if x)
    return found


def _location(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return spec.origin if spec else None
