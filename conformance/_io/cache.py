"""What is kept between commands only to save time. Deleting it loses nothing."""

import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

VARIABLE = "CONFORMANCE_CACHE_DIR"
MOST_STABLE_BYTES = 2 * 2**30


def cache_folder(name: str) -> Path:
    root = os.environ.get(VARIABLE) or user_cache_path("train-conformance")
    return Path(root, name).expanduser().absolute()


def stable_states(otherwise: Path) -> Path:
    """Their folder, or `otherwise` if it is unwritable. The longest unused make room."""
    folder, room = cache_folder("stable-states"), MOST_STABLE_BYTES
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        files = {x: x.stat() for x in folder.glob("stable-" + "[0-9a-f]" * 16)}
        for path in sorted(files, key=lambda x: files[x].st_mtime, reverse=True):
            if (room := room - files[path].st_size) < 0:
                path.unlink()
                path.with_suffix(".lock").unlink()
    return folder if os.access(folder, os.W_OK) else otherwise
