"""A dry run: the script and its children read the user's files, but change only an overlay."""

import fcntl
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from conformance._audit.dry_run.overlay import Overlay
from conformance._audit.dry_run.redirect import NO_ROOM, Redirector
from conformance._audit.dry_run.tracer import Call, CannotTrace, Tracer
from conformance._core.errors import CannotJudge

ELSEWHERE = "_root"
"""The part of ``--keep``'s folder for what was written outside the working folder."""


class DryRun:
    """Its `folder` holds what is written. The ranks of one machine share one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def run(self, fork: Callable[[Callable[[], None]], int], exempt: Path) -> int:
        """See `Tracer.run`. The process really writes to the `exempt` folder."""
        try:
            with ExitStack() as stack:
                redirector = stack.enter_context(closing(Redirector(Overlay(self.folder, exempt))))
                lock = stack.enter_context((self.folder / "lock").open("wb"))

                def handle(call: Call) -> None:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    try:
                        redirector.handle(call)
                    finally:
                        fcntl.flock(lock, fcntl.LOCK_UN)

                return Tracer(handle, redirector.traced, redirector.refused).run(fork)
        except CannotTrace as reason:
            raise CannotJudge(
                f"a dry run is not possible on this system ({reason}), so the script was not "
                "started. Give it an output folder that holds nothing you need, and pass "
                "--in-place. Or audit a real run, with --every N."
            ) from None
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise CannotJudge(
                f"the dry run has no room in {self.folder} for what the script writes "
                f"({error.strerror}). Set TMPDIR to a folder on a larger disk."
            ) from None

    def has_written(self) -> bool:
        return any(Overlay(self.folder, self.folder).written())

    def finish(self, keep: Path | None) -> None:
        """Once every process has ended. Moves the files that were written to `keep`, if given."""
        overlay, here = Overlay(self.folder, self.folder), Path.cwd()
        overlay.remove_strays()
        if not keep:
            return
        keep.mkdir(parents=True, exist_ok=True)
        for seen, real in list(overlay.written()):
            inside = seen.is_relative_to(here)
            target = keep / (seen.relative_to(here) if inside else f"{ELSEWHERE}{seen}")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(real, target)


def require_empty(keep: Path) -> None:
    if os.path.lexists(keep) and not (keep.is_dir() and not any(keep.iterdir())):
        raise CannotJudge(f"--keep {keep} is in use. Name a new or an empty folder.")
