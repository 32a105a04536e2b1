"""Rewriting a process's system calls, so that it sees the overlay in place of the disk."""

import errno
import itertools
import os
import socket
import struct
from collections import deque
from collections.abc import Callable

from conformance._audit.dry_run import syscalls
from conformance._audit.dry_run.overlay import Entry, Overlay, refusal
from conformance._audit.dry_run.syscalls import Name, Syscall
from conformance._audit.dry_run.tracer import Call, machine_name

_AT_FDCWD, _PATH_MAX = -100, 4096
_UNIX = struct.pack("H", socket.AF_UNIX)
_DT_UNKNOWN = 0
_FIRST_TICKET = 2**30
"""As a position in a folder, every file system accepts it, and none is likely to give it."""
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Redirector:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._machine = overlay, machine_name()
        numbered = {getattr(x, self._machine): x for x in syscalls.SYSCALLS.values()}
        self.traced = {number: x for number, x in numbered.items() if number is not None}
        self.refused = syscalls.REFUSED[self._machine]
        self._listings: dict[tuple[str, int], deque[bytes]] = {}
        """The records still to be read, by folder and ticket."""
        self._tickets = itertools.count(_FIRST_TICKET)
        self._socket_folders: list[int] = []

    def close(self) -> None:
        while self._socket_folders:
            os.close(self._socket_folders.pop())

    def handle(self, call: Call) -> None:
        """A call that cannot be redirected fails. Raises if the overlay's disk is full."""
        syscall = self.traced[call.number]
        action: Callable[[Call, Syscall], None] = getattr(self, f"_{syscall.action}")
        try:
            action(call, syscall)
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            self._answer(call, -(error.errno or errno.EIO))

    def _answer(self, call: Call, result: int) -> None:
        """Run a call without an effect in this one's place."""
        call.number, call.result = syscalls.GETPID[self._machine], result

    def _find(self, call: Call, name: Name, follow: bool) -> Entry:
        if not (path := _path(call, name)):
            raise refusal(errno.ENOENT)
        start = "/" if path.startswith("/") else _start(call, name)
        return self._overlay.find(start, path, follow, call.thread)

    def _send(self, call: Call, name: Name, entry: Entry, real: str) -> None:
        """Make the call use the real path. A final slash is kept, since it demands a folder."""
        if entry.diverted or self._overlay.holds(real):
            assert name.path is not None
            slash = "/" if _path(call, name).endswith("/") else ""
            call.point_at(name.path, os.fsencode(real + slash) + b"\0")

    def _read(self, call: Call, syscall: Syscall) -> None:
        [name] = syscall.names
        if path := _path(call, name):
            start = "/" if path.startswith("/") else _start(call, name)
            follow = _follows(call, syscall) or path.endswith("/")
            entry = self._overlay.find(start, path, follow, call.thread)
            if entry.diverted:
                self._send(call, name, entry, self._overlay.to_read(entry))

    def _open(self, call: Call, syscall: Syscall) -> None:
        assert syscall.flags is not None
        self._open_with(call, syscall.names[0], call.integer(syscall.flags))

    def _creat(self, call: Call, syscall: Syscall) -> None:
        self._open_with(call, syscall.names[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def _truncate(self, call: Call, syscall: Syscall) -> None:
        to_nothing = 0 if call.arguments[1] else os.O_TRUNC
        self._open_with(call, syscall.names[0], os.O_WRONLY | to_nothing)

    def _open_with(self, call: Call, name: Name, flags: int) -> None:
        overlay, is_exclusive = self._overlay, bool(flags & os.O_CREAT and flags & os.O_EXCL)
        is_folder = _path(call, name).endswith("/")
        entry = self._find(call, name, is_folder or not (is_exclusive or flags & os.O_NOFOLLOW))
        if is_folder and flags & os.O_CREAT:
            raise refusal(errno.EISDIR)
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            real = overlay.for_unnamed_file(entry)
        elif is_exclusive or (flags & os.O_CREAT and not overlay.exists(entry)):
            real = overlay.to_create(entry)
        elif flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and not (is_folder or flags & _NO_DATA):
            real = overlay.to_write(entry, keeps_content=not flags & os.O_TRUNC)
        elif entry.diverted:
            real = overlay.to_read(entry)
        else:
            return
        self._send(call, name, entry, real)

    def _alter(self, call: Call, syscall: Syscall) -> None:
        [name] = syscall.names
        if path := _path(call, name):
            entry = self._find(call, name, _follows(call, syscall) or path.endswith("/"))
            if real := self._overlay.to_alter(entry):
                return self._send(call, name, entry, real)
        elif self._overlay.may_change(_start(call, name)):
            return None
        return self._answer(call, 0)

    def _create(self, call: Call, syscall: Syscall, is_folder: bool = False) -> None:
        entry = self._find(call, name := syscall.names[0], follow=False)
        self._send(call, name, entry, self._overlay.to_create(entry, is_folder))

    def _mkdir(self, call: Call, syscall: Syscall) -> None:
        self._create(call, syscall, is_folder=True)

    def _remove(self, call: Call, syscall: Syscall) -> None:
        entry = self._find(call, name := syscall.names[0], follow=False)
        self._send(call, name, entry, self._overlay.to_remove(entry))

    def _rename(self, call: Call, syscall: Syscall) -> None:
        source, target = (self._find(call, name, follow=False) for name in syscall.names)
        source = self._overlay.move_into_cache(source, target)
        reals = self._overlay.to_rename(source, target)
        for name, entry, real in zip(syscall.names, (source, target), reals, strict=True):
            self._send(call, name, entry, real)

    def _link(self, call: Call, syscall: Syscall) -> None:
        source = self._find(call, syscall.names[0], _follows(call, syscall))
        target = self._find(call, syscall.names[1], follow=False)
        reals = self._overlay.to_link(source, target)
        for name, entry, real in zip(syscall.names, (source, target), reals, strict=True):
            self._send(call, name, entry, real)

    def _bind(self, call: Call, _: Syscall) -> None:
        if entry := self._socket_entry(call, follow=False):
            if self._overlay.exists(entry):
                raise refusal(errno.EADDRINUSE)
            self._send_socket(call, entry, self._overlay.to_create(entry))

    def _connect(self, call: Call, _: Syscall) -> None:
        if entry := self._socket_entry(call, follow=True):
            self._send_socket(call, entry, self._overlay.to_read(entry))

    def _socket_entry(self, call: Call, follow: bool) -> Entry | None:
        """None unless the address is a file's."""
        address = call.read(call.arguments[1], min(call.integer(2), _PATH_MAX))
        path = os.fsdecode(address[len(_UNIX) :].partition(b"\0")[0])
        if not (address.startswith(_UNIX) and path):
            return None
        return self._overlay.find(_start(call, Name(None, None)), path, follow, call.thread)

    def _send_socket(self, call: Call, entry: Entry, real: str) -> None:
        """An address holds only 107 bytes, so it goes by way of a descriptor of this process."""
        if not (entry.diverted or self._overlay.holds(real)):
            return
        folder, name = os.path.split(real)
        links = {os.readlink(f"/proc/self/fd/{x}"): x for x in self._socket_folders}
        if folder not in links:
            links[folder] = os.open(folder, os.O_PATH)
            self._socket_folders.append(links[folder])
        address = _UNIX + os.fsencode(f"/proc/{os.getpid()}/fd/{links[folder]}/{name}")
        call.point_at(1, address)
        call.arguments[2] = len(address)

    def _getcwd(self, call: Call, _: Syscall) -> None:
        if self._overlay.holds(real := _start(call, Name(None, None))):
            path = os.fsencode(self._overlay.as_seen(real)) + b"\0"
            if len(path) > call.arguments[1]:
                raise refusal(errno.ERANGE)
            call.write(call.arguments[0], path)
            self._answer(call, len(path))

    def _getdents(self, call: Call, _: Syscall) -> None:
        """List a changed folder. The descriptor's position is set to a ticket for the rest."""
        folder, descriptor = _start(call, Name(0, None)), call.integer(0)
        if self._overlay.is_hidden(folder):
            self._answer(call, 0)
        if self._overlay.is_hidden(folder) or not self._overlay.is_changed(folder):
            return
        with open(f"/proc/{call.thread}/fdinfo/{descriptor}", "rb") as details:
            ticket = int(details.readline().split()[1])
        if not ticket:
            ticket = next(self._tickets)
            names = [(x.name, x.inode()) for x in self._overlay.listing(folder)]
            dots = [(name, os.stat(f"{folder}/{name}").st_ino) for name in (".", "..")]
            self._listings[folder, ticket] = deque(_record(*x, ticket) for x in dots + names)
        if (records := self._listings.get((folder, ticket))) is None:
            return  # The folder changed while it was being listed, which a listing need not show.
        data = bytearray()
        while records and len(data) + len(records[0]) <= call.integer(2):
            data += records.popleft()
        if records and not data:
            raise refusal(errno.EINVAL)
        call.write(call.arguments[1], bytes(data))
        call.number, call.result = syscalls.LSEEK[self._machine], len(data)
        call.arguments[1:3] = ticket, os.SEEK_SET


_NO_DATA = os.O_DIRECTORY | getattr(os, "O_PATH", 0)


def _path(call: Call, name: Name) -> str:
    if name.path is None or not call.arguments[name.path]:
        return ""
    return os.fsdecode(call.read(call.arguments[name.path], _PATH_MAX).partition(b"\0")[0])


def _start(call: Call, name: Name) -> str:
    """The real path of the descriptor, or of the working folder."""
    descriptor = _AT_FDCWD if name.folder is None else call.integer(name.folder)
    link = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
    try:
        return os.readlink(f"/proc/{call.thread}/{link}")
    except FileNotFoundError:
        raise refusal(errno.EBADF) from None


def _follows(call: Call, syscall: Syscall) -> bool:
    flags = 0 if syscall.flags is None else call.integer(syscall.flags)
    if syscall.follows:
        return not flags & syscalls.AT_SYMLINK_NOFOLLOW
    return bool(flags & syscalls.AT_SYMLINK_FOLLOW)


def _record(name: str, inode: int, ticket: int) -> bytes:
    """A `linux_dirent64`. Its type is left open, so that the reader asks for it by name."""
    text = os.fsencode(name) + b"\0"
    size = -(-(struct.calcsize("=QqHB") + len(text)) // 8) * 8
    return (struct.pack("=QqHB", inode, ticket, size, _DT_UNKNOWN) + text).ljust(size, b"\0")
