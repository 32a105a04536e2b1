"""OneFlow's OFRecord parts: each record is a 64-bit length and a protobuf map of features."""

import re
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import MAX_IMAGE_BYTES, Catalogue, Split
from conformance._io.files import check_size
from conformance._io.protobuf import fields, integers

_BYTES, _INT32, _INT64 = 1, 4, 5
"""The kinds of `Feature`, each a list whose values are field 1."""
_AGAIN = "Write or copy the part again."


def recognises(path: Path) -> bool:
    return re.fullmatch(r"part-\d+", path.name) is not None


def read(parts: dict[Split, list[Path]], catalogue: Catalogue) -> None:
    catalogue.kind = "OFRecord"
    for split, paths in parts.items():
        numbered = sorted((int(path.name.removeprefix("part-")), path) for path in paths)
        if absent := set(range(min(numbered[-1][0], 10**6))) - {number for number, _ in numbered}:
            catalogue.notes.append(f"part {min(absent)} is missing from {paths[0].parent}")
        for _, path in numbered:
            _read_part(path, split, catalogue)


def _read_part(path: Path, split: Split, catalogue: Catalogue) -> None:
    end = path.stat().st_size
    if not end:
        catalogue.notes.append(f"{path} is empty")
    with path.open("rb") as file:
        while (start := file.tell()) < end:
            place, size = f"{path}, offset {start}", int.from_bytes(file.read(8), "little")
            if start + 8 + size > end:
                raise CannotJudge(
                    f"{place}: the record is truncated: it needs {8 + size} bytes, and "
                    f"{end - start} are left. {_AGAIN}"
                )
            check_size(f"{place}: the record", size, MAX_IMAGE_BYTES)
            record = file.read(size)
            image, label = _parse(record, place)
            at = start + 8 + record.find(image)
            catalogue.add_span(split, label, path, at, len(image), place)


def _parse(record: bytes, place: str) -> tuple[bytes, int]:
    try:
        pairs = (dict(fields(entry)) for number, entry in fields(record) if number == 1)
        features = {pair[1].decode(errors="replace"): dict(fields(pair[2])) for pair in pairs}
        images = [x for _, x in fields(features.get("encoded", {}).get(_BYTES, b""))]
        kinds = features.get("class/label", {})
        labels = [x for _, x in fields(kinds.get(_INT32) or kinds.get(_INT64, b""))]
        numbers = [number for packed in labels for number in integers(packed)]
    except (LookupError, ValueError):
        raise CannotJudge(f"{place}: the record is damaged. {_AGAIN}") from None
    if len(images) != 1 or len(numbers) != 1:
        raise CannotJudge(
            f"{place}: a record needs one image in `encoded` and one integer in `class/label`. "
            f"This one has {', '.join(map(repr, features)) or 'no features'}."
        )
    return images[0], numbers[0]
