"""Users' weights: finding them, telling their format, and bringing them to torchvision's form."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from conformance._core.contract import Array, Arrays, Shapes
from conformance._core.errors import CannotJudge
from conformance._io import hub
from conformance._io.guard import protect
from conformance._io.hub import is_hub_name
from conformance._io.hub_config import check_resnet
from conformance._io.pickles import Damaged
from conformance._io.weights import formats, torch_files
from conformance._io.weights.names import translate
from conformance._spec.models.model import Model

MOST_BYTES = 2**31
_KNOWN = "Known are safetensors, .pth, .pdparams, OneFlow's checkpoints and Hugging Face names."
_INDEX = ".index.json"
_OF_THE_HUB = tuple(name + suffix for name in hub.FILES for suffix in ("", _INDEX))
"""In the order in which Transformers looks for them."""
_IN_A_FOLDER = (*_OF_THE_HUB, "checkpoint.safetensors")


def load_weights(source: str, model: Model, shapes: Shapes, new_head: bool) -> dict[str, Array]:
    """The tensors of `shapes` in float32, with a `new_head` all but the last layer's."""
    if model.name == "resnet50" and (config := _config_if_any(source)):
        check_resnet(config, model)
    path = _download(source) if is_hub_name(source) else Path(source)
    try:
        protect(weight_files(path))
        return translate(_read(path), model, shapes, new_head, source)
    except Damaged as error:
        raise CannotJudge(
            f"{path} is truncated or damaged, or holds no weights ({error}). "
            f"Save or copy it again. {_KNOWN}"
        ) from None
    except FileNotFoundError as error:
        raise CannotJudge(f"there is no {error.filename}. Correct --weights. {_KNOWN}") from None
    except OSError as error:
        raise CannotJudge(f"cannot read {error.filename or path}: {error.strerror}.") from None


def weight_files(path: Path) -> Iterator[Path]:
    """Those that `path` stands for."""
    folder = path.parent if path.name == formats.ONEFLOW_PICKLE else path
    if not folder.is_dir():
        yield path
        if path.name.endswith(_INDEX) and path.exists():
            yield from (path.parent / name for name in _shard_names(_places(path)))
    elif inside := _file_in(folder):
        yield from weight_files(inside)
    else:
        yield from (folder / formats.ONEFLOW_PICKLE, *folder.glob("*/out"), *folder.glob("*/meta"))


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in _IN_A_FOLDER if (folder / name).exists()), None)


def _config_if_any(source: str) -> Path | None:
    """An image model needs none, and one beside a checkpoint of another name is not its own."""
    if is_hub_name(source):
        with suppress(CannotJudge):
            return hub.file_beside(source, hub.CONFIG)
    elif os.path.isdir(source) or Path(source).name in _OF_THE_HUB:
        return hub.file_beside(source, hub.CONFIG)
    return None


def _download(name: str) -> Path:
    """The model's one file, or its index with the shards beside it."""
    path = hub.download(name, _OF_THE_HUB)
    if path.name.endswith(_INDEX):
        # The cache names the folder after the commit, which a branch may have left by now.
        commit, size = f"{name.partition('@')[0]}@{path.parent.name}", 0
        for shard in _shard_names(_places(path)):
            size += hub.download(commit, [shard]).stat().st_size
            _check_size(name, size)
    return path


def _places(index: Path) -> dict[str, str]:
    """Each tensor's shard, relative to the index's folder."""
    places = hub.read_table(index).get("weight_map")
    if not places or not isinstance(places, dict):
        raise CannotJudge(f"{index} has no `weight_map`. Save the model again.")
    for name in places.values():
        parts = name.split("/") if isinstance(name, str) and "\0" not in name else [""]
        if not parts[0] or ".." in parts:
            raise CannotJudge(
                f"{index} names {name!r}, which is no file in its folder. Save the model again."
            )
    return places


def _shard_names(places: dict[str, str]) -> list[str]:
    return sorted(set(places.values()))


def _check_size(source: Path | str, size: int) -> None:
    if size > MOST_BYTES:
        raise CannotJudge(
            f"{source} is over the limit of {MOST_BYTES // 2**30} GiB. Save the weights alone."
        )


def _read(path: Path) -> Arrays:
    if path.is_dir():
        inside = _file_in(path)
        return _read(inside) if inside else formats.read_oneflow(path, MOST_BYTES)
    if path.name == formats.ONEFLOW_PICKLE:
        return _read(path.parent)
    _check_size(path, path.stat().st_size)
    return _read_shards(path) if path.name.endswith(_INDEX) else _read_file(path)


def _read_shards(index: Path) -> Arrays:
    places = _places(index)
    found: Arrays = {}
    shards = {name: index.parent / name for name in _shard_names(places)}
    _check_size(index, sum(path.stat().st_size for path in shards.values()))
    for shard, path in shards.items():
        try:
            tensors = _read_file(path)
        except Damaged as error:
            raise Damaged(f"{shard}: {error}") from None
        # Of a tensor that is in two shards, the index says which counts.
        found |= {name: x for name, x in tensors.items() if places.get(name, shard) == shard}
    return found


def _read_file(path: Path) -> Arrays:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CannotJudge(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if start[8:9] == b"{":
        return formats.read_safetensors(path)
    if start.startswith(b"PK"):
        try:
            return torch_files.read_zip(path, MOST_BYTES)
        except zipfile.BadZipFile as error:
            raise Damaged(error) from None
    if torch_files.LEGACY_MAGIC in start:
        return torch_files.read_legacy(path)
    return formats.read_pickle(path)
