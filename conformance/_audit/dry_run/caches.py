"""The download and compiler caches, to which a dry run may add."""

import getpass
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SHARED_MEMORY = "/dev/shm"

_IN_USER_CACHE = (
    *("huggingface", "torch", "paddle", "clip", "whisper", "kagglehub", "modelscope"),
    *("torch_extensions", "paddle_extensions", "flashinfer", "ccache"),
)
_IN_HOME = (".paddlenlp", ".oneflow", "nltk_data", ".triton", ".nv", ".cupy", ".ccache")
_VARIABLES = (
    *("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE", "TIKTOKEN_CACHE_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "PADDLE_EXTENSION_DIR"),
    *("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CCACHE_DIR", "PYTHONPYCACHEPREFIX"),
)
_HOMES = {
    "HF_HOME": ("hub", "datasets", "modules", "xet", "assets"),
    "HF_HUB_CACHE": (".locks",),
    "HUGGINGFACE_HUB_CACHE": (".locks",),
    "TORCH_HOME": ("hub", "kernels"),
    "TRITON_HOME": (".triton",),
}
"""These often name a general scratch folder. Unless it is empty, only these parts are caches."""
_ANYWHERE = re.compile(r"/(__pycache__|(models|datasets)--[^/]+)(/|$)")
"""Python's bytecode, and the Hub's downloads under any `cache_dir`."""


class Caches:
    def __init__(self) -> None:
        personal = [Path(os.path.realpath(x)) for x in (".", _home(), tempfile.gettempdir())]
        folders = (Path(os.path.realpath(os.path.expanduser(x))) for x in _candidates())
        self._folders = tuple(
            f"{folder}/"
            for folder in folders
            if not any(x.is_relative_to(folder) for x in personal)
        )

    def hold(self, path: str) -> bool:
        return f"{path}/".startswith(self._folders) or bool(_ANYWHERE.search(path))

    def lie_under(self, path: str) -> bool:
        return any(folder.startswith(f"{path}/") for folder in self._folders)


def _home() -> Path:
    return Path(os.path.expanduser("~"))


def _candidates() -> Iterator[Path]:
    for cache in (_home() / ".cache", os.environ.get("XDG_CACHE_HOME")):
        if cache:
            yield from (Path(cache, name) for name in _IN_USER_CACHE)
    yield from (_home() / name for name in _IN_HOME)
    with suppress(KeyError, OSError):  # A container's user may have no name.
        yield Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    yield from (Path(os.environ[name]) for name in _VARIABLES if os.environ.get(name))
    for name, parts in _HOMES.items():
        if os.environ.get(name):
            home = Path(os.path.expanduser(os.environ[name]))
            yield from (home / part for part in parts)
            if all(entry.name in parts for entry in home.glob("*")):
                yield home
