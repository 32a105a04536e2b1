"""Telling a data set's splits from its classes, by their names and by what they hold."""

import re
from itertools import chain, combinations
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._core.text import some
from conformance._io.data import ofrecord
from conformance._io.data.catalogue import EVAL_NAMES, Catalogue, Split
from conformance._io.data.listing import child, entries

TRAINING_WORDS = ("train", "training", "训练")
EVAL_WORDS = (*EVAL_NAMES[:-1], "验证", "dev", "eval", "evaluation", "test", "testing", "测试")
"""In order of preference."""

_WORD = "|".join(sorted((*TRAINING_WORDS, *EVAL_WORDS), key=len, reverse=True))
_FILLER = r"data|set|split|images?|imgs?|pictures?|pics?|photos?|files?|dir|folder|数据|集|[\W\d_]"
_NAME = re.compile(rf"(.*[\W\d_])??({_WORD})([\W\d_].*|(?:{_FILLER})*)")


def split_folders(folder: Path) -> dict[Split, Path]:
    """The training folder and its validation folder; or else the folder itself."""
    named = {x: own for x in entries(folder) if (own := _role(x.name)) and x.is_dir()}
    held_out = [x for x in named if named[x][0] in EVAL_WORDS]
    held_out.sort(key=lambda x: EVAL_WORDS.index(named[x][0]))
    train = child(folder, TRAINING_WORDS[:2])
    if train is None or not train.is_dir():
        # `bullet_train` and `test_tube` are classes, but `seg_train` and `seg_test` are a pair.
        rests = {"", *(named[x][1] for x in held_out)}
        found = [x for x in named if x not in held_out and named[x][1] in rests and _parts(x)]
        if len(found) != 1:
            return {"train": folder}
        [train] = found
    # Under any other name than the usual ones, it may hold images without labels.
    usual = [x for x in held_out if x.name.lower() in (*EVAL_NAMES, "testing")]
    fitting = [x for x in held_out if x not in usual and _parts(x) & _parts(train)]
    chosen = next(iter([*usual, *fitting]), None)
    return {"train": _inner(train), **({"eval": _inner(chosen)} if chosen else {})}


def check_classes(folder: Path, classes: list[Path], catalogue: Catalogue) -> None:
    """Refuse class folders that look like splits: by name, or by having the same subfolders."""
    first_with: dict[str, Path] = {}
    shared: dict[tuple[Path, Path], list[str]] = {}
    for own in classes:
        for name in sorted(_parts(own)):
            if (other := first_with.setdefault(name, own)) != own:
                shared.setdefault((other, own), []).append(name)
    pairs = [(a, b, some(names, 3)) for (a, b), names in shared.items() if len(names) > 1]
    roles = {x: role for x in classes if (role := _role(x.name))}
    by_name = ((a, b) for a, b in combinations(roles, 2) if _are_split_pair(roles[a], roles[b]))
    for a, b in chain(((a, b) for a, b, _ in pairs if a in roles or b in roles), by_name):
        raise CannotJudge(
            f"{a} and {b} look like splits, and not like classes. Call them `train` and `val`, "
            "each with a folder for every class, or name one with --data. If they are classes, "
            f"put them in {folder / 'train'}."
        )
    for a, b, names in pairs[:1]:
        catalogue.notes.append(
            f"{a.name} and {b.name} are taken for classes, although both hold {names}. If they "
            "are splits, call them `train` and `val`"
        )


def _role(name: str) -> tuple[str, str] | None:
    """The split's word in the name, and what else the name says."""
    found = _NAME.fullmatch(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return (found[2], re.sub(_FILLER, "", f"{found[1] or ''}{found[3]}")) if found else None


def _are_split_pair(one: tuple[str, str], other: tuple[str, str]) -> bool:
    """Whether two names differ only in the split, as ``train_images`` and ``test_images`` do."""
    return one[0] != other[0] and one[1] == other[1]


def _inner(folder: Path) -> Path:
    """Unpacking often leaves ``train/train``."""
    inside = folder / folder.name
    return inside if inside.is_dir() and entries(folder) == [inside] else folder


def _parts(folder: Path) -> set[str]:
    """The names of its subfolders, and "/" if it has OFRecord parts."""
    found = entries(_inner(folder))
    return {x.name for x in found if x.is_dir()} | {"/" for x in found if ofrecord.recognises(x)}
