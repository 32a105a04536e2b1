"""Holds today's commands and documents to the recorded ones."""

import json
import math
import shlex
import shutil

from recording import RELEASED

from support import conformance

PROSE = {"summary", "text", "message", "notes", "notices", "remarks", "context", "read_as"}
"""For people, and free to be reworded."""
MACHINE = {"environment", "platform", "versions", "figures", "parameter_differences"}
"""Tables whose keys depend on the machine too."""
ROUNDED = {"losses", "loss", "found", "error", "layers", "state_checksum", "usage"}
ACCURACY = {"top1", "top5", "top1_range", "top5_range"}
LIVE = PROSE | MACHINE | ROUNDED | ACCURACY
"""What may differ when a target trains again on another processor."""
GROWING = {"verdicts"}
"""Lists that may gain entries after the released ones."""


def read(path):
    return json.loads(path.read_text())


def recorded(name):
    return read(RELEASED / "commands" / f"{name}.json")


def bring(folder, *names):
    """Copy recorded files, so that no command can change the originals."""
    for name in names:
        copy = shutil.copytree if (RELEASED / name).is_dir() else shutil.copy
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        copy(RELEASED / name, folder / name)


def departures(old, new, free=(), place="", key="", exact=True):
    """Where `new` lacks a key of `old`, or has another type, or outside `free` another value."""
    exact = exact and key not in free
    if type(old) is not type(new):
        yield f"{place} was {old!r:.60}, is {new!r:.60}"
    elif isinstance(old, dict):
        for name in old if exact or key not in MACHINE else ():
            if name in new:
                yield from departures(old[name], new[name], free, f"{place}.{name}", name, exact)
            else:
                yield f"{place}.{name} is gone"
    elif isinstance(old, list):
        if exact and (len(new) < len(old) if key in GROWING else len(new) != len(old)):
            yield f"{place} had {len(old)} entries, has {len(new)}"
        for index, pair in enumerate(zip(old, new, strict=False)):
            yield from departures(*pair, free, f"{place}[{index}]", "", exact)
    elif exact and not (
        old == new or (type(old) is float and math.isclose(old, new, rel_tol=1e-7))
    ):
        yield f"{place} was {old!r}, is {new!r}"


def assert_kept(old, new, free=()):
    found = list(departures(old, new, free))
    assert not found, "\n".join(found)


def again(name, folder, *flags):
    """Run a recorded command line in `folder`. Return the released document and today's."""
    old = recorded(name)
    result = conformance(*shlex.split(old["line"]), *flags, "--json", cwd=folder, OMP_NUM_THREADS=1)
    assert result.returncode == old["status"], result.stdout[-3000:] + result.stderr[-3000:]
    return old["output"], json.loads(result.stdout)
