"""Temporary folders and files, and removing those that a killed command left.

Each has a name with our prefix, and is locked while in use. The kernel releases a lock when its
process ends, so a lock that can be taken belongs to no running command.
"""

import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

_PREFIX = "conformance-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    remove_abandoned_folders()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with (folder / ".new").open("wb") as lock:
        try:
            # Locked before it has the name that others look for.
            _hold(lock)
            (folder / ".new").rename(_lock_of(folder))
            yield folder
        finally:
            _remove_folder(folder)


def remove_abandoned_folders() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                _if_abandoned(_lock_of(folder), partial(_remove_folder, folder))


@contextmanager
def partial_file(path: Path) -> Iterator[BinaryIO]:
    """A new file beside `path`. It is removed unless it has been renamed."""
    for old in path.parent.glob(f".*.{_PREFIX}{'[0-9a-f]' * 8}.partial"):
        _if_abandoned(old, old.unlink)
    while True:
        new = path.with_name(f".{path.name[:40]}.{_PREFIX}{uuid.uuid4().hex[:8]}.partial")
        with new.open("xb") as file:
            try:
                _hold(file)
                # Until it was locked, another command could take it for abandoned.
                if new.exists():
                    yield file
                    return
            finally:
                new.unlink(missing_ok=True)


def _lock_of(folder: Path) -> Path:
    """Named after the folder, so that a user's renamed copy of the folder is never removed."""
    return folder / f".{folder.name}.lock"


def _hold(file: BinaryIO) -> None:
    # On a file system without locks, no other command can lock and remove the file either.
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


def _if_abandoned(lock: Path, remove: Callable[[], None]) -> None:
    with suppress(OSError), open(os.open(lock, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove()


def _remove_folder(folder: Path) -> None:
    """The lock goes last, so that a removal which is cut short is finished later."""
    with suppress(OSError):
        for entry in set(folder.iterdir()) - {_lock_of(folder)}:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        shutil.rmtree(folder)
