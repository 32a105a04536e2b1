"""Seeded random changes to the working folder. It prints each outcome, and then all that is there.

file_operations.py SEED COUNT
"""

import errno
import os
import random
import shutil
import stat
import sys
from pathlib import Path

NAMES = ["a", "b", "run", "old", "last.pt", "log", "link", "up", "empty", "new"]
rng, top = random.Random(int(sys.argv[1])), os.getcwd()


def contents(folder):
    for entry in sorted(os.scandir(folder), key=lambda x: x.name):
        if entry.is_symlink():
            yield entry.path, "->", os.readlink(entry.path)
        elif entry.is_dir():
            yield entry.path, "/"
            yield from contents(entry.path)
        else:
            yield entry.path, Path(entry.path).read_bytes(), stat.filemode(entry.stat().st_mode)


def pick():
    """A path that stays inside, most often of something that exists."""
    known = [x[0] for x in contents(".")] or ["."]
    path = rng.choice(
        [rng.choice(known), os.path.join(rng.choice([".", *known]), rng.choice(NAMES))]
    )
    path = rng.choice([path] * 5 + [f"{path}/", f"{top}/{path}", f"{path}/../{rng.choice(NAMES)}"])
    inside = os.path.realpath(path).startswith(f"{top}/")
    return path if inside and os.path.realpath(os.path.dirname(path)).startswith(top) else pick()


def write(mode):
    def action(path, _):
        with open(path, mode) as file:
            return file.write(str(rng.random())[:5].encode())

    return action


def by_descriptor(path, _):
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    os.close(os.open("made", os.O_WRONLY | os.O_CREAT, dir_fd=folder))
    return sorted(os.listdir(folder))


def from_inside(path, _):
    os.chdir(path)
    try:
        Path("here").write_text("inside")
        return sorted(os.listdir())
    finally:
        os.chdir(top)


ACTIONS = {
    **{mode: write(mode) for mode in ("wb", "ab", "r+b", "xb")},
    "read": lambda path, _: Path(path).read_bytes(),
    "list": lambda path, _: sorted(os.listdir(path)),
    "kind": lambda path, _: stat.filemode(os.lstat(path).st_mode)[0],
    "truncate": lambda path, _: os.truncate(path, rng.choice([0, 2])),
    "chmod": lambda path, _: os.path.isfile(path) and os.chmod(path, 0o750),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(f"{path}/a", exist_ok=True),
    "unlink": lambda path, _: os.unlink(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: ".." in path or path.endswith("/") or shutil.rmtree(path),
    "rename": os.rename,
    "replace": os.replace,
    "copy": lambda path, other: shutil.copyfile(path, other) and None,
    "symlink": lambda path, _: os.symlink(rng.choice(NAMES), path),
    "descriptor": by_descriptor,
    "chdir": from_inside,
}

for _ in range(int(sys.argv[2])):
    name, paths = rng.choice(list(ACTIONS)), (pick(), pick())
    try:
        outcome = ACTIONS[name](*paths)
    except OSError as error:
        outcome = errno.errorcode.get(error.errno, "refused")
    print(name, *(x.removeprefix(top) for x in paths), outcome)
print(*contents("."), sep="\n")
