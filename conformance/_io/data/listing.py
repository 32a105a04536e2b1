"""Listing a folder without hidden files and those that operating systems add."""

import os
from collections.abc import Iterable
from pathlib import Path

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def entries(folder: Path) -> list[Path]:
    """Sorted by name."""
    return [folder / name for name in sorted(os.listdir(folder)) if not is_system_file(name)]


def child(folder: Path, names: Iterable[str]) -> Path | None:
    """The first of `names` that is in the folder, ignoring case."""
    wanted = list(names)
    with os.scandir(folder) as found:
        there = {x.name.lower(): x.name for x in found if x.name.lower() in wanted}
    return next((folder / there[name] for name in wanted if name in there), None)
