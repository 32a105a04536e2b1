"""A worker's entry point, run as a script: ``python boot.py JOB_FOLDER``.

The interpreter has its framework and NumPy, and perhaps nothing of ours. Our packages are
imported by location, so that the rest of the parent's environment cannot shadow this one's.
"""

import importlib.util
import json
import os
import signal
import sys
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path


class _ByLocation:
    def __init__(self, locations: "dict[str, str]") -> None:
        self._locations = locations

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name not in self._locations:
            return None
        return importlib.util.spec_from_file_location(name, self._locations[name])


def _end_with_parent(lifeline: int, own_group: bool) -> None:
    """The pipe closes when the parent ends, however it ends."""
    os.read(lifeline, 1)
    os.kill(0 if own_group else os.getpid(), signal.SIGKILL)


def is_installed(module: str) -> bool:
    """A mere folder of that name does not count."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.10, which a worker needs.")
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text(encoding="utf-8"))
    # A user's script keeps its input, and shares the command's process group.
    own_group = "lifeline" not in job
    lifeline = os.dup(0) if own_group else job["lifeline"]
    # A process that such a script starts has none.
    if lifeline is not None:
        os.set_inheritable(lifeline, False)
        threading.Thread(target=_end_with_parent, args=(lifeline, own_group), daemon=True).start()
    if own_group:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).resolve().parent)]
    sys.meta_path.insert(0, _ByLocation(job["packages"]))
    if not is_installed(job["requires"]):
        # By hand, since NumPy may be missing too. Of several ranks, one says it for all.
        if "channel" in job:
            os.write(job["channel"], json.dumps({"missing": job["requires"]}).encode() + b"\n")
        if not own_group:
            sys.exit(f"{sys.executable} has no {job['requires']}. Install it there.")
        threading.Event().wait()
    module, _, name = job["service"].partition(":")
    getattr(importlib.import_module(module), name)(job, folder).serve()


if __name__ == "__main__":
    main()
