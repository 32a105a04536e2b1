"""The commands that a launcher started. Each audits its own rank, and rank 0's judges them all.

They talk only before and after their scripts, so the script's collectives are never disturbed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np

from conformance._audit.dry_run import DryRun
from conformance._audit.process import Script, run_script
from conformance._audit.summary import Summary
from conformance._audit.worker.record import Step, load_step, save_step, step_numbers
from conformance._audit.worker.schedule import Plan
from conformance._audit.worker.weights import weights_path
from conformance._core.errors import COULD_NOT_JUDGE, CannotJudge
from conformance._io.leftovers import scratch_folder
from conformance._runtime import launcher, rendezvous
from conformance._runtime.worker.channel import Channel

_JOIN_SECONDS = 300
_PATIENCE = 30
"""After one rank's script has failed, the others may wait for it for ever."""


class Ranks:
    def __init__(self, rank: int = 0, count: int = 1, links: Sequence[Channel] = ()) -> None:
        self.rank, self.count, self._links = rank, count, links

    @classmethod
    def as_launched(cls) -> "Ranks":
        if not launcher.launched():
            return cls()
        launch = launcher.read_launch()
        if launch.rank:
            sockets = [rendezvous.join(launch, "audit", _JOIN_SECONDS)]
        else:
            sockets = rendezvous.gather(launch, "audit", _JOIN_SECONDS)
        return cls(launch.rank, launch.ranks, [Channel(x) for x in sockets])

    def follow(self, script: Script, plan: Plan, keep: Path | None) -> int:
        """As any rank but 0, which does all the reporting. Returns the exit status."""
        [link] = self._links
        with suppress(EOFError, OSError), scratch_folder() as folder:
            count = link.receive()
            for step in range(count):
                link.receive().tofile(weights_path(folder, step))
            job = {"handover": {"source": str(folder)}} if count else {}
            with self.dry_run(script, keep) as files:
                summary = run_script(script, plan, folder, files, ranks=self.count, **job)
                _be_patient(link, summary, plan)
                numbers, summary.reproducer = step_numbers(folder), None
                link.send([msgspec.to_builtins(summary), len(numbers)])
                for number in numbers:
                    link.send(load_step(folder, number))
                return int(link.receive())
        return COULD_NOT_JUDGE

    @contextmanager
    def dry_run(self, script: Script, keep: Path | None) -> Iterator[DryRun | None]:
        """The overlay of the first rank whose folder this one can see. None for a real run.

        That rank must stay in the block until the others' scripts have ended.
        """
        if not script.is_dry:
            yield None
            return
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
        try:
            values = [value, *(link.receive() for link in self._links)]
        except EOFError:
            raise CannotJudge("another rank ended before its script began.") from None
        for link in self._links:
            link.send(values)
        return values

    def hand_out(self, trusted: Path | None) -> None:
        """The weights in that folder."""
        count = 0
        while trusted and weights_path(trusted, count).exists():
            count += 1
        for link in self._links:
            link.send(count)
            for step in range(count):
                assert trusted
                link.send(np.fromfile(weights_path(trusted, step), np.uint8))

    def collect(self, own: Summary, plan: Plan, folder: Path) -> tuple[list[Summary], list[Path]]:
        """Each rank's summary, and the folder of its steps."""
        summaries, folders = [own], [folder]
        for rank, link in enumerate(self._links, 1):
            folders.append(theirs := folder / f"rank-{rank}")
            theirs.mkdir()
            for earlier in summaries:
                _be_patient(link, earlier, plan)
            try:
                summary, count = link.receive()
                for _ in range(count):
                    save_step(theirs, Step(**link.receive()))
            except (EOFError, OSError):
                summary = {"ending": "gave no result"}
            summaries.append(msgspec.convert(summary, Summary))
        return summaries, folders

    def announce(self, status: int) -> None:
        """Only once the report is out: a launcher ends all ranks as soon as one has failed."""
        for link in self._links:
            with suppress(OSError):
                link.send(status)


def recorded(folders: Sequence[Path]) -> Iterator[list[Step]]:
    """The steps that every rank has."""
    for number in sorted(set.intersection(*(set(step_numbers(x)) for x in folders))):
        yield [load_step(x, number) for x in folders]


def _be_patient(link: Channel, summary: Summary, plan: Plan) -> None:
    if not summary.ended_well and summary.steps != plan.end:
        link.connection.settimeout(_PATIENCE)
