"""The commands that a launcher started. Each runs its own rank, and rank 0's judges them all.

They talk only before and after a script, so the script's collectives are never disturbed.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from conformance._audit.dry_run import DryRun
from conformance._audit.process import Script, Trainer, run_script
from conformance._audit.run import Run
from conformance._audit.summary import Summary
from conformance._audit.worker.schedule import Plan
from conformance._core.errors import COULD_NOT_JUDGE, CannotJudge
from conformance._io.leftovers import scratch_folder
from conformance._runtime import launcher, rendezvous, slurm
from conformance._runtime.worker.channel import Channel

_JOIN_SECONDS = 300
_PATIENCE = 30
"""After one rank's script has failed, the others may wait for it for ever."""
_RESULTS, _WEIGHTS = "*-[0-9]*", "weights-*"


class Ranks:
    def __init__(
        self, rank: int = 0, links: Sequence[Channel] = (), count: int = 1, is_one_job: bool = True
    ) -> None:
        """Unless it `is_one_job`, the commands may be tasks that have nothing to do with each
        other."""
        self.rank, self.count, self._links = rank, count, links
        self._place = {"rank": (rank, count) if is_one_job else (0, 1), "has_company": count > 1}

    @classmethod
    def as_launched(cls) -> "Ranks":
        tasks = slurm.read_launch()
        if not tasks and not launcher.launched():
            return cls()
        launch = tasks or launcher.read_launch()
        if launch.rank:
            sockets = [rendezvous.join(launch, "audit", _JOIN_SECONDS)]
        else:
            sockets = rendezvous.gather(launch, "audit", _JOIN_SECONDS)
        return cls(launch.rank, [Channel(x) for x in sockets], launch.ranks, not tasks)

    @contextmanager
    def dry_run(self, script: Script, keep: Path | None = None) -> Iterator[DryRun | None]:
        """None for a real run. The runs in this block see each other's files."""
        if not script.is_dry:
            yield None
            return
        self._order("enter", keeps=bool(keep))
        with self._overlay(keep) as files:
            yield files
        self._order("leave")

    @contextmanager
    def _overlay(self, keep: Path | None) -> Iterator[DryRun]:
        """That of the first rank whose folder this one can see."""
        with scratch_folder() as mine:
            first = next(Path(x) for x in self._exchange(str(mine)) if Path(x).exists())
            files = DryRun(first / "dry-run")
            try:
                yield files
            finally:
                if first == mine:
                    files.finish(keep)

    def _exchange(self, value: str) -> list[str]:
        """Each rank's value."""
        if self.rank:
            self._links[0].send(value)
            return list(self._links[0].receive())
        values = [value, *map(_answer, self._links)]
        for link in self._links:
            link.send(values)
        return values

    def _order(self, kind: str, **details: Any) -> None:
        for link in self._links:
            # A rank that has ended is noticed when its answer is due.
            with suppress(OSError):
                link.connection.settimeout(None)
                link.send([kind, details])

    def run(
        self, script: Script, plan: Plan, folder: Path, files: DryRun | None, **job: Any
    ) -> Run:
        """On every rank. `job` is added to each one's."""
        variables = launcher.for_another_run() if self._links and script.hidden else {}
        details = {"role": script.role, "hidden": script.hidden, "variables": variables}
        self._order("run", **details, plan=asdict(plan), job=job)
        for link in self._links if (source := job.get("handover", {}).get("source")) else ():
            if _answer(link):
                _send_files(link, Path(source), _WEIGHTS)
        trainers = run_script(_with(script, variables), plan, folder, files, **job, **self._place)
        for rank, link in enumerate(self._links, 1):
            _be_patient(link, trainers, plan)
            trainers += self._collect(link, rank, folder / f"rank-{rank}")
        return Run(script, plan, folder, sorted(trainers, key=lambda x: x.summary.rank))

    def _collect(self, link: Channel, rank: int, folder: Path) -> list[Trainer]:
        found = []
        try:
            for number, summary in enumerate(link.receive()):
                _receive_files(link, folder / str(number))
                found.append(Trainer(msgspec.convert(summary, Summary), folder / str(number)))
        except (EOFError, OSError):
            return [Trainer(Summary(rank=rank, ranks=self.count, ending="gave no result"), folder)]
        return found

    def follow(self, scripts: Sequence[Script], keep: Path | None) -> int:
        """As any rank but 0, which gives the orders and does all the reporting.

        Returns the exit status.
        """
        [link], files = self._links, None
        with suppress(EOFError, OSError), scratch_folder() as folder, ExitStack() as overlay:
            while (order := link.receive())[0] != "exit":
                link.connection.settimeout(None)
                kind, details = order
                if kind == "enter":
                    files = overlay.enter_context(self._overlay(keep if details["keeps"] else None))
                elif kind == "leave":
                    overlay.close()
                    files = None
                else:
                    script = next(x for x in scripts if x.role == details["role"])
                    self._obey(script, details, folder, files)
            return int(order[1]["status"])
        return COULD_NOT_JUDGE

    def _obey(self, script: Script, order: Any, folder: Path, files: DryRun | None) -> None:
        [link], job, plan = self._links, order["job"], Plan(**order["plan"])
        if source := job.get("handover", {}).get("source"):
            copy = folder / source.replace(os.sep, "_")
            link.send(is_lacking := not (Path(source).exists() or copy.exists()))
            if is_lacking:
                _receive_files(link, copy)
            job["handover"]["source"] = str(copy) if copy.exists() else source
        script = _with(replace(script, hidden=order["hidden"]), order["variables"])
        with scratch_folder() as own:
            trainers = run_script(script, plan, own, files, **job, **self._place)
            _be_patient(link, trainers, plan)
            summaries = (msgspec.structs.replace(x.summary, reproducer=None) for x in trainers)
            link.send(list(map(msgspec.to_builtins, summaries)))
            for trainer in trainers:
                _send_files(link, trainer.folder, _RESULTS)

    def announce(self, status: int) -> None:
        """Only once the report is out: a launcher ends all ranks as soon as one has failed."""
        self._order("exit", status=status)


def _with(script: Script, variables: Mapping[str, str]) -> Script:
    return replace(script, environment={**os.environ, **variables}) if variables else script


def _answer(link: Channel) -> Any:
    try:
        return link.receive()
    except (EOFError, OSError):
        raise CannotJudge("another rank ended before its script began.") from None


def _send_files(link: Channel, folder: Path, pattern: str) -> None:
    paths = [x for x in folder.glob(pattern) if x.is_file()]
    link.send([x.name for x in paths])
    for path in paths:
        link.send(np.fromfile(path, np.uint8))


def _receive_files(link: Channel, folder: Path) -> None:
    folder.mkdir(parents=True)
    for name in link.receive():
        link.receive().tofile(folder / Path(name).name)


def _be_patient(link: Channel, trainers: Sequence[Trainer], plan: Plan) -> None:
    if any(not x.summary.ended_well and x.summary.steps != plan.end for x in trainers):
        link.connection.settimeout(_PATIENCE)
