"""Looking into a folder, past what operating systems leave there."""

import os
from collections.abc import Iterable
from pathlib import Path

_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def entries(folder: Path) -> list[Path]:
    """Sorted by name."""
    return [folder / name for name in sorted(os.listdir(folder)) if not is_litter(name)]


def child(folder: Path, names: Iterable[str]) -> Path | None:
    """The first of these that is there, in any case."""
    wanted = list(names)
    with os.scandir(folder) as found:
        there = {x.name.lower(): x.name for x in found if x.name.lower() in wanted}
    return next((folder / there[name] for name in wanted if name in there), None)
