"""Users' weights: finding them, telling their format, and bringing them to torchvision's form."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from conformance._core.contract import Array, Arrays, Shapes
from conformance._core.errors import CannotJudge
from conformance._io import hub
from conformance._io.guard import protect
from conformance._io.hub import is_hub_name
from conformance._io.pickles import Damaged
from conformance._io.weights import formats, torch_files
from conformance._io.weights.names import translate
from conformance._spec.models.model import Model

MOST_BYTES = 2**31
_KNOWN = "Known are safetensors, .pth, .pdparams, OneFlow's checkpoints and Hugging Face names."
_INDEX = "model.safetensors.index.json"
_IN_A_FOLDER = (*hub.FILES, _INDEX, "checkpoint.safetensors")


def load_weights(source: str, model: Model, shapes: Shapes, new_head: bool) -> dict[str, Array]:
    """The tensors of `shapes` in float32, with a `new_head` all but the last layer's."""
    path = hub.download(source) if is_hub_name(source) else Path(source)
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
    elif inside := _file_in(folder):
        yield from _shards(inside) if inside.name == _INDEX else [inside]
    else:
        yield from (folder / formats.ONEFLOW_PICKLE, *folder.glob("*/out"), *folder.glob("*/meta"))


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in _IN_A_FOLDER if (folder / name).exists()), None)


def _shards(index: Path) -> list[Path]:
    if not isinstance(places := hub.read_table(index).get("weight_map"), dict):
        raise CannotJudge(f"{index} has no `weight_map`. Save the model again.")
    return sorted({index.parent / Path(str(name)).name for name in places.values()})


def _read(path: Path) -> Arrays:
    if path.is_dir():
        inside = _file_in(path)
        return _read(inside) if inside else formats.read_oneflow(path, MOST_BYTES)
    if path.name == formats.ONEFLOW_PICKLE:
        return _read(path.parent)
    files = _shards(path) if path.name == _INDEX else [path]
    if sum(x.stat().st_size for x in files) > MOST_BYTES:
        raise CannotJudge(
            f"{path} is over the limit of {MOST_BYTES // 2**30} GiB. Save the weights alone."
        )
    if path.name == _INDEX:
        return {name: x for file in files for name, x in formats.read_safetensors(file).items()}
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
