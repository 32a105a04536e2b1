"""The files behind the flags that pytest and the command line share, for the guard."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from conformance._core.axes import PRECISION_NAMES
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.guard import Output


def graph_outputs(folder: str | None) -> Iterator[Output]:
    """Adapters choose the names, so any file in a static target's folders may be replaced."""
    from conformance._io.targets import all_targets

    if folder:
        for target in (x for x in all_targets() if x.spec.static):
            for dtype in PRECISION_NAMES:
                found = Path(folder, target.name).expanduser().glob(f"*-{dtype}/**/*")
                yield from (Output("--dump-graph", path) for path in found)


@contextmanager
def owning_graphs(folder: str | None) -> Iterator[None]:
    """Refuse graphs' folders that hold a file of the user's, and record the graphs afterwards."""
    from conformance._io.ownership import UNKNOWN_START, OutputFolder

    root = Path(folder or "").expanduser()

    def names() -> list[str]:
        return [str(x.path.relative_to(root)) for x in graph_outputs(folder) if x.path.is_file()]

    graphs = OutputFolder("--dump-graph", root)
    if before := names():
        graphs.require_replaceable(dict.fromkeys(before, UNKNOWN_START))
    try:
        yield
    finally:
        if after := names():
            graphs.record(after)


def setting_inputs(settings: Iterable[str]) -> Iterator[Path]:
    """Of ``NAME=PATH`` or ``PATH``, as --python and --option take it."""
    for setting in settings:
        yield (path := Path(os.path.expanduser(setting.partition("=")[2] or setting)))
        if os.path.isdir(path):
            yield from path.glob("*")


def golden_inputs(folder: str | None) -> Iterator[Path]:
    """Goldens, pins and the lists of divergences."""
    from conformance._io.goldens.divergences import divergences_path
    from conformance._io.goldens.golden import FILE_NAME
    from conformance._io.targets import all_adapters

    yield from (Path(x.divergences) for x in all_adapters() if x.divergences)
    for root in (SHIPPED_GOLDENS, *([Path(folder).expanduser()] if folder else [])):
        yield divergences_path(root)
        for pattern in (f"*/{FILE_NAME}", f"*/*/{FILE_NAME}", "*/*/model.json", "*/*/script.json"):
            for golden in root.glob(pattern):
                own = (".json", ".npz", ".safetensors")
                yield from (x for x in golden.parent.iterdir() if x.suffix in own)
