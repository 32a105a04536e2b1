"""Linux's system calls that name a file, and which of their arguments mean what."""

from typing import Literal, NamedTuple

AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW = 0x100, 0x400


class Name(NamedTuple):
    """The positions of the arguments that name one file."""

    folder: int | None
    """A descriptor that a relative path starts from. Without a path, it is the file itself."""
    path: int | None


Action = Literal[
    "read", "open", "creat", "truncate", "alter", "create", "mkdir", "remove", "rename", "link",
    "bind", "connect", "getcwd", "getdents",
]  # fmt: skip


class Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    action: Action
    names: tuple[Name, ...] = ()
    follows: bool = True
    """Whether a symbolic link in the last place is followed, unless a flag says otherwise."""
    flags: int | None = None
    """The position of its flags."""


_PATH, _AT, _DESCRIPTOR = (Name(None, 0),), (Name(0, 1),), (Name(0, None),)
_TWO_PATHS, _TWO_AT = (Name(None, 0), Name(None, 1)), (Name(0, 1), Name(2, 3))

SYSCALLS = {
    "stat": Syscall(4, None, "read", _PATH),
    "lstat": Syscall(6, None, "read", _PATH, follows=False),
    "newfstatat": Syscall(262, 79, "read", _AT, flags=3),
    "statx": Syscall(332, 291, "read", _AT, flags=2),
    "statfs": Syscall(137, 43, "read", _PATH),
    "access": Syscall(21, None, "read", _PATH),
    "faccessat": Syscall(269, 48, "read", _AT),
    "faccessat2": Syscall(439, 439, "read", _AT, flags=3),
    "readlink": Syscall(89, None, "read", _PATH, follows=False),
    "readlinkat": Syscall(267, 78, "read", _AT, follows=False),
    "getxattr": Syscall(191, 8, "read", _PATH),
    "lgetxattr": Syscall(192, 9, "read", _PATH, follows=False),
    "listxattr": Syscall(194, 11, "read", _PATH),
    "llistxattr": Syscall(195, 12, "read", _PATH, follows=False),
    "inotify_add_watch": Syscall(254, 27, "read", (Name(None, 1),)),
    "chdir": Syscall(80, 49, "read", _PATH),
    "execve": Syscall(59, 221, "read", _PATH),
    "execveat": Syscall(322, 281, "read", _AT, flags=4),
    "open": Syscall(2, None, "open", _PATH, flags=1),
    "openat": Syscall(257, 56, "open", _AT, flags=2),
    "creat": Syscall(85, None, "creat", _PATH),
    "truncate": Syscall(76, 45, "truncate", _PATH),
    "chmod": Syscall(90, None, "alter", _PATH),
    "fchmod": Syscall(91, 52, "alter", _DESCRIPTOR),
    "fchmodat": Syscall(268, 53, "alter", _AT),
    "fchmodat2": Syscall(452, 452, "alter", _AT, flags=3),
    "chown": Syscall(92, None, "alter", _PATH),
    "fchown": Syscall(93, 55, "alter", _DESCRIPTOR),
    "lchown": Syscall(94, None, "alter", _PATH, follows=False),
    "fchownat": Syscall(260, 54, "alter", _AT, flags=4),
    "utime": Syscall(132, None, "alter", _PATH),
    "utimes": Syscall(235, None, "alter", _PATH),
    "futimesat": Syscall(261, None, "alter", _AT),
    "utimensat": Syscall(280, 88, "alter", _AT, flags=3),
    "setxattr": Syscall(188, 5, "alter", _PATH),
    "lsetxattr": Syscall(189, 6, "alter", _PATH, follows=False),
    "fsetxattr": Syscall(190, 7, "alter", _DESCRIPTOR),
    "removexattr": Syscall(197, 14, "alter", _PATH),
    "lremovexattr": Syscall(198, 15, "alter", _PATH, follows=False),
    "fremovexattr": Syscall(199, 16, "alter", _DESCRIPTOR),
    "mknod": Syscall(133, None, "create", _PATH, follows=False),
    "mknodat": Syscall(259, 33, "create", _AT, follows=False),
    "symlink": Syscall(88, None, "create", (Name(None, 1),), follows=False),
    "symlinkat": Syscall(266, 36, "create", (Name(1, 2),), follows=False),
    "mkdir": Syscall(83, None, "mkdir", _PATH, follows=False),
    "mkdirat": Syscall(258, 34, "mkdir", _AT, follows=False),
    "rmdir": Syscall(84, None, "remove", _PATH, follows=False),
    "unlink": Syscall(87, None, "remove", _PATH, follows=False),
    "unlinkat": Syscall(263, 35, "remove", _AT, follows=False),
    "rename": Syscall(82, None, "rename", _TWO_PATHS, follows=False),
    "renameat": Syscall(264, 38, "rename", _TWO_AT, follows=False),
    "renameat2": Syscall(316, 276, "rename", _TWO_AT, follows=False),
    "link": Syscall(86, None, "link", _TWO_PATHS, follows=False),
    "linkat": Syscall(265, 37, "link", _TWO_AT, follows=False, flags=4),
    "bind": Syscall(49, 200, "bind"),
    "connect": Syscall(42, 203, "connect"),
    "getcwd": Syscall(79, 17, "getcwd"),
    "getdents64": Syscall(217, 61, "getdents"),
}

GETPID = {"x86_64": 39, "aarch64": 172}
LSEEK = {"x86_64": 8, "aarch64": 62}

_NEWER_THAN_THIS_TABLE = range(463, 512)
_ON_BOTH = (425, 428, 430, 437, *_NEWER_THAN_THIS_TABLE)
"""io_uring_setup, open_tree, fsopen and openat2."""
REFUSED = {
    "x86_64": (155, 161, 165, 166, 304, 308, *_ON_BOTH),
    "aarch64": (41, 51, 40, 39, 265, 268, *_ON_BOTH),
}
"""Ways to a file that cannot be redirected: also pivot_root, chroot, mount, umount2,
open_by_handle_at and setns. They fail as they do on a kernel that lacks them."""
