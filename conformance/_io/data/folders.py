"""A folder for each class, as ImageNet and Imagenette have. Labels follow the sorted names."""

import os
from collections.abc import Iterator
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Catalogue, Split
from conformance._io.data.decoding import is_image
from conformance._io.data.listing import entries, is_system_file
from conformance._io.data.splits import check_classes


def read(folders: dict[Split, Path], catalogue: Catalogue, is_split: bool) -> None:
    catalogue.kind = "class folders"
    names = [path.name for path in entries(folders["train"]) if path.is_dir()]
    if len(names) < 2:
        raise CannotJudge(
            f"{folders['train']} has {len(names)} class folders. Put the images in a folder "
            "for each class, at least two, or list them in a file of `path label` lines."
        )
    if not is_split:
        check_classes(folders["train"], [folders["train"] / name for name in names], catalogue)
    catalogue.require_classes(len(names), folders["train"])
    catalogue.class_names = names
    labels = {name: label for label, name in enumerate(names)}
    others, example = 0, ""
    for split, folder in folders.items():
        for entry in entries(folder):
            before = catalogue.counts[split]
            for path in _files(str(entry), ()):
                if not is_image(path):
                    others, example = others + 1, example or path
                elif entry.is_dir() and entry.name in labels:
                    catalogue.add_file(split, labels[entry.name], path)
                else:
                    raise CannotJudge(
                        f"{path} has no class: it is not in a folder named like one in "
                        f"{folders['train']}. Move it there, or use a list of `path label` lines."
                    )
            if split == "train" and entry.is_dir() and catalogue.counts[split] == before:
                catalogue.notes.append(f"the class folder {entry} has no images")
    if others:
        catalogue.notes.append(f"passed over {others} files that are no images, such as {example}")


def _files(path: str, above: tuple[str, ...]) -> Iterator[str]:
    """The files under `path`, at any depth and following links."""
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:
        for name in sorted(os.listdir(path)):
            if not is_system_file(name):
                yield from _files(os.path.join(path, name), (*above, real))
