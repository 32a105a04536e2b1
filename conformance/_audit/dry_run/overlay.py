"""A copy-on-write view of the whole file system, kept in a folder.

To change a name in one of the user's folders, the overlay first *takes* it: from then on the name
lives in a stand-in for that folder. What the name held is represented there by a *stub*, which
only says where the original is. The kernel can then rename, link or remove the stub as it would
the original, and nothing is copied until a file is opened for a change in place.

All state is on disk, so that the ranks of one machine can share it.
"""

import errno
import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from conformance._audit.dry_run.caches import SHARED_MEMORY, Caches

_ENTRIES, _TAKEN, _ORIGIN = ".conformance-entries", ".conformance-taken", ".conformance-origin"
_STUB_MODE = stat.S_IFREG | stat.S_ISVTX | stat.S_IRUSR
"""The sticky bit means nothing on a file, so no other file has this mode."""
_NOT_ON_DISK = ("/proc/", "/sys/", "/dev/")
_MOST_LINKS = 40
LARGE = 16 * 2**20
"""A larger file is not copied merely to change its mode or times."""


class Entry(NamedTuple):
    """A name in a folder. Nothing need be there."""

    folder: str
    """The real path of a folder of the user's, or of one that the run made."""
    name: str
    diverted: bool = False
    """The way here led through the overlay, so the kernel would not find it."""
    trail: tuple[str, ...] = ()
    """The real paths of the folders from the root down to it."""

    @property
    def path(self) -> str:
        return f"{self.folder.rstrip('/')}/{self.name}"


def refusal(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Overlay:
    """Methods return the real path to use, or raise the `OSError` that the script is to get."""

    def __init__(self, folder: Path, exempt: Path) -> None:
        """The `exempt` folder is the audit's own, and is written directly."""
        self._root, self._added = f"{folder.resolve()}/files", folder / "added"
        self._exempt, self._caches = f"{exempt.resolve()}/", Caches()
        self._added.mkdir(exist_ok=True)
        self._count = folder / "folders-taken"
        """It grows by a byte whenever any rank takes a folder's name."""
        self._count.touch()
        self._untouched: set[str] = set()
        """Folders known not to have been taken, which spares most lookups the disk."""
        self._counted = 0

    def holds(self, path: str) -> bool:
        return path.startswith(f"{self._root}/")

    def find(self, start: str, path: str, follow: bool, thread: int) -> Entry:
        """Resolve `path` from the folder `start`, as the kernel would for this thread."""
        trail = ["/" if path.startswith("/") else start]
        while trail[0] not in ("/", ""):
            trail.insert(0, self._parent(trail[0]))
        diverted, left, links = self.holds(trail[-1]), _components(path), 0
        if self._counted != (count := os.stat(self._count).st_size):
            self._counted, self._untouched = count, set()
        while left:
            name = left.pop()
            if left and (known := f"{trail[-1].rstrip('/')}/{name}") in self._untouched:
                trail.append(known)
                continue
            if name == "..":
                trail = trail[:-1] or trail
            if name in (".", ".."):
                continue
            if trail[-1] == "/proc" and name in ("self", "thread-self"):
                name = str(thread)
            entry = Entry(trail[-1], name)
            slot = self._slot(entry)
            diverted = diverted or self.holds(slot)
            real, mode = self._content(slot)
            if stat.S_ISLNK(mode) and (left or follow) and not _is_open_file(real, mode):
                if (links := links + 1) > _MOST_LINKS:
                    raise refusal(errno.ELOOP)
                target = os.readlink(real)
                trail = ["/"] if target.startswith("/") else trail
                left += _components(target)
            elif not left:
                return Entry(entry.folder, name, diverted, tuple(trail))
            elif stat.S_ISDIR(mode):
                trail.append(real)
                if not (self.holds(slot) or self._is_writable(entry)):
                    self._untouched.add(real)
            else:
                raise refusal(errno.ENOTDIR if mode else errno.ENOENT)
        return Entry(trail[-1], ".", diverted)

    def to_read(self, entry: Entry) -> str:
        return self._content(self._slot(entry))[0]

    def to_write(self, entry: Entry, keeps_content: bool) -> str:
        """For opening a file that exists."""
        real, mode = self._content(self._slot(entry))
        if not mode:
            raise refusal(errno.ENOENT)
        if not stat.S_ISREG(mode) or self.holds(real) or self._is_writable(entry):
            return real
        if not os.access(real, os.W_OK):
            raise refusal(errno.EACCES)
        return self._copy_up(entry, real, keeps_content)

    def to_alter(self, entry: Entry) -> str | None:
        """For changing a mode, an owner or a time. None if the change is to be dropped."""
        real, mode = self._content(self._slot(entry))
        if not mode:
            raise refusal(errno.ENOENT)
        if self.may_change(real):
            return real
        if stat.S_ISREG(mode) and os.path.getsize(real) <= LARGE and os.access(real, os.R_OK):
            return self._copy_up(entry, real, keeps_content=True)
        return None

    def to_create(self, entry: Entry, is_folder: bool = False) -> str:
        if self.exists(entry):
            raise refusal(errno.EEXIST)
        return entry.path if self._claim(entry, is_folder) else self._to_change(entry)

    def to_remove(self, entry: Entry) -> str:
        if not self.exists(entry):
            raise refusal(errno.ENOENT)
        if self._is_writable(entry):
            return entry.path
        return self._emptied(self._to_change(entry))

    def to_rename(self, source: Entry, target: Entry) -> tuple[str, str]:
        if not self.exists(source):
            raise refusal(errno.ENOENT)
        # The kernel cannot see that a folder lies inside what a stub stands for.
        if self.to_read(source) in target.trail:
            raise refusal(errno.EINVAL)
        if self.to_read(target) in source.trail:
            raise refusal(errno.ENOTEMPTY)
        if self._is_writable(source) and self._claim(target):
            return source.path, target.path
        return self._to_change(source), self._emptied(self._to_change(target))

    def to_link(self, source: Entry, target: Entry) -> tuple[str, str]:
        """A link to a user's file is a link to its stub, so writing to it cannot reach the file."""
        if not self.exists(source):
            raise refusal(errno.ENOENT)
        if self.exists(target):
            raise refusal(errno.EEXIST)
        if self._is_writable(source) and self._claim(target):
            return source.path, target.path
        is_open_file = source.path.startswith("/proc/")
        return source.path if is_open_file else self._take(source), self._to_change(target)

    def for_unnamed_file(self, entry: Entry) -> str:
        """The folder in which O_TMPFILE makes a file, which may be linked there later."""
        folder = self.to_read(entry)
        inside = Entry(folder, uuid.uuid4().hex)
        if not os.path.isdir(folder) or self._is_shared(inside) or self._is_writable(inside):
            return folder
        return os.path.dirname(self._to_change(inside))

    def move_into_cache(self, source: Entry, target: Entry) -> Entry:
        """If a file that the run wrote is to be renamed into a cache, first bring it next to that.

        Returns where the file is now. The overlay may be on another file system than the cache.
        """
        real, mode = self._content(self._slot(source))
        is_download = self.holds(real) and stat.S_ISREG(mode) and not self.exists(target)
        beside = Entry(target.folder, f".{uuid.uuid4().hex}.partial", diverted=True)
        if not (is_download and self._is_shared(target) and self._claim(beside)):
            return source
        shutil.move(real, beside.path)
        return beside

    def exists(self, entry: Entry) -> bool:
        return os.path.lexists(self._slot(entry))

    def may_change(self, real: str) -> bool:
        """Whether a real path is none of the user's files."""
        return self.holds(real) or self._is_writable(Entry(*os.path.split(real)))

    def is_hidden(self, folder: str) -> bool:
        """The audit's own folders look empty, or a script that cleans up /tmp would wreck them."""
        return f"{folder}/" in (self._exempt, self._root.removesuffix("files"))

    def is_changed(self, folder: str) -> bool:
        return os.access(self._beside(folder, _TAKEN), os.F_OK)

    def listing(self, folder: str) -> list[os.DirEntry[str]]:
        taken = set(_names(self._beside(folder, _TAKEN)))
        entries = [x for x in os.scandir(folder) if x.name not in taken]
        return entries + (list(os.scandir(self._beside(folder, _ENTRIES))) if taken else [])

    def as_seen(self, real: str) -> str:
        """The path by which the run knows a folder that it made."""
        return real.removeprefix(self._root).replace(f"/{_ENTRIES}", "")

    def written(self, folder: str = "/", seen: str = "/") -> Iterator[tuple[Path, Path]]:
        """Each file and link that the run left: its path as the run saw it, and its real one."""
        names = _names(folder)
        if not self.holds(folder):
            names = _names(self._beside(folder, "")) + _names(self._beside(folder, _ENTRIES))
        for name in sorted(set(names) - {_ENTRIES, _TAKEN}):
            real, mode = self._content(self._slot(Entry(folder, name)))
            if stat.S_ISDIR(mode):
                yield from self.written(real, os.path.join(seen, name))
            elif self.holds(real) and (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
                yield Path(seen, name), Path(real)

    def remove_strays(self) -> None:
        """Remove the run's shared memory, and what it added to a cache and then moved away."""
        for mark in self._added.iterdir():
            entry = Entry(*os.path.split(os.readlink(mark)))
            if entry.folder == SHARED_MEMORY or self.holds(self._slot(entry)):
                with suppress(OSError):
                    os.unlink(entry.path)

    def _beside(self, folder: str, name: str) -> str:
        return f"{self._root}{folder.rstrip('/')}/{name}"

    def _slot(self, entry: Entry) -> str:
        """Where the name lives now."""
        if entry.name == ".":
            return entry.folder
        if os.access(f"{self._beside(entry.folder, _TAKEN)}/{entry.name}", os.F_OK):
            return f"{self._beside(entry.folder, _ENTRIES)}/{entry.name}"
        return entry.path

    def _content(self, slot: str) -> tuple[str, int]:
        """The real path and the mode of what a slot holds. The mode is 0 if it holds nothing."""
        try:
            mode = os.lstat(slot).st_mode
        except FileNotFoundError:
            return slot, 0
        if self.holds(slot):
            stub = f"{slot}/{_ORIGIN}" if stat.S_ISDIR(mode) else slot
            if mode == _STUB_MODE or (stat.S_ISDIR(mode) and os.path.lexists(stub)):
                return self._content(os.fsdecode(Path(stub).read_bytes()))
        return slot, mode

    def _parent(self, folder: str) -> str:
        parent = os.path.dirname(folder)
        is_stand_in = self.holds(parent) and parent.endswith(f"/{_ENTRIES}")
        return (self.as_seen(parent) or "/") if is_stand_in else parent

    def _mark_of(self, entry: Entry) -> Path:
        return self._added / hashlib.sha256(os.fsencode(entry.path)).hexdigest()

    def _is_writable(self, entry: Entry) -> bool:
        """Whether a name outside the overlay may really change, since no user's file has it."""
        path = entry.path
        if self.holds(self._slot(entry)):
            return False
        if path.startswith(self._exempt):
            return True
        if path.startswith(_NOT_ON_DISK) and not path.startswith(f"{SHARED_MEMORY}/"):
            return True
        return self._mark_of(entry).is_symlink()

    def _is_shared(self, entry: Entry) -> bool:
        return not self.holds(self._slot(entry)) and self._caches.hold(entry.path)

    def _claim(self, entry: Entry, is_folder: bool = False) -> bool:
        """Whether the name may really be made or replaced. If it is new, it becomes the run's."""
        if self._is_writable(entry):
            return True
        if self.exists(entry) or self.holds(self._slot(entry)):
            return False
        needed = self._caches.lie_under(entry.path) if is_folder else entry.folder == SHARED_MEMORY
        if not (needed or self._is_shared(entry)):
            return False
        self._mark_of(entry).symlink_to(entry.path)
        return True

    def _to_change(self, entry: Entry) -> str:
        if entry.name == ".":
            raise refusal(errno.EINVAL)
        if not os.access(entry.folder, os.W_OK):
            raise refusal(errno.EACCES)
        return self._take(entry)

    def _take(self, entry: Entry) -> str:
        if self.holds(slot := self._slot(entry)):
            return slot
        for part in (_ENTRIES, _TAKEN):
            os.makedirs(self._beside(entry.folder, part), exist_ok=True)
        taken = f"{self._beside(entry.folder, _ENTRIES)}/{entry.name}"
        mode = self._content(slot)[1]
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(slot), taken)
        elif mode:
            stub = Path(taken, _ORIGIN) if stat.S_ISDIR(mode) else Path(taken)
            stub.parent.mkdir(exist_ok=True)
            stub.write_bytes(os.fsencode(slot))
            stub.chmod(stat.S_IMODE(_STUB_MODE))
        Path(self._beside(entry.folder, _TAKEN), entry.name).touch()
        if stat.S_ISDIR(mode):
            os.truncate(self._count, self._count.stat().st_size + 1)
        return taken

    def _emptied(self, slot: str) -> str:
        """Turn the stub of an empty folder into an empty folder, which the kernel may remove."""
        real, mode = self._content(slot)
        if stat.S_ISDIR(mode) and real != slot and not self.listing(real):
            os.unlink(f"{slot}/{_ORIGIN}")
        return slot

    def _copy_up(self, entry: Entry, original: str, keeps_content: bool) -> str:
        slot, copy = self._take(entry), Path(self._root, _ORIGIN)
        copy.unlink(missing_ok=True)
        if keeps_content:
            shutil.copy2(original, copy)
        else:
            copy.touch()
            shutil.copymode(original, copy)
        copy.replace(slot)
        return slot


def _components(path: str) -> list[str]:
    """The last comes first."""
    return [name for name in reversed(path.split("/")) if name]


def _names(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []


def _is_open_file(link: str, mode: int) -> bool:
    """Whether a link is /proc's for a pipe, a deleted file or a file that is open for writing."""
    if not link.startswith("/proc/") or link.split("/")[-2] != "fd":
        return False
    target = os.readlink(link)
    return bool(mode & stat.S_IWUSR) or not (target.startswith("/") and os.path.exists(target))
