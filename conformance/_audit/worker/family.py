"""The audited processes of one script: its own, and those that it starts to train in.

Each has a folder, in which empty files tell the others how far it is.
"""

import fcntl
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

CHILDREN = "child-*"
_PATIENCE, _STARTING, _GRACE = 300.0, 30.0, 2.0
"""The seconds to wait for a process that trains, for one that may be about to, and for one that
has taken its steps, and may now be stuck in a collective."""
_POLL = 0.02


class Member:
    def __init__(self, root: Path, folder: Path) -> None:
        self.root, self.folder = root, folder
        self._lock: int | None = None

    def new_folder(self) -> Path:
        """For a process that this one starts."""
        self._register()
        folder = self.root / CHILDREN.replace("*", f"{os.getpid()}-{time.monotonic_ns()}")
        folder.mkdir()
        return folder

    def mark(self, state: str) -> None:
        """As "started", "training", "over" or "done". A script that is alone needs no mark."""
        if self._lock is not None or self.folder != self.root:
            with suppress(OSError):
                self._register()
                (self.folder / state).open("x").close()

    def _register(self) -> None:
        """The kernel releases this lock when the process ends, and a fork does not inherit it."""
        if self._lock is None:
            self._lock = os.open(self.folder / "pid", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.lockf(self._lock, fcntl.LOCK_EX)
            os.write(self._lock, str(os.getpid()).encode())
            (self.folder / "started").touch()

    def _others(self) -> list[Path]:
        folders = [self.root, *sorted(self.root.glob(CHILDREN))] if self._lock is not None else []
        return [x for x in folders if x != self.folder]

    def wait_for_others(self, is_stopping: bool) -> None:
        """A launcher ends all its processes once one has ended, and so does a dry run."""
        self.mark("done")
        start = time.monotonic()
        while any(self._is_busy(x, time.monotonic() - start, is_stopping) for x in self._others()):
            time.sleep(_POLL)

    def _is_busy(self, other: Path, waited: float, is_stopping: bool) -> bool:
        if (other / "done").exists() or ((other / "started").exists() and not _pid_of(other)):
            return False
        if (other / "over").exists():
            return time.time() - (other / "over").stat().st_mtime < _GRACE
        if (other / "training").exists():
            return waited < (_PATIENCE if is_stopping else _STARTING)
        is_sibling = other.name.rpartition("-")[0] == self.folder.name.rpartition("-")[0]
        return is_stopping and is_sibling and waited < _STARTING

    def end_others(self) -> None:
        """The first one first, so that it sees no other fail."""
        for pid in filter(None, map(_pid_of, self._others())):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _pid_of(folder: Path) -> int:
    """Zero unless that process is still running."""
    with suppress(FileNotFoundError), (folder / "pid").open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return int(file.read() or 0)
    return 0
