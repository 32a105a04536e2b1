"""Finding results: in HTML reports, in JUnit XML, and in the folders of runs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from conformance._errors import CannotJudge
from conformance._files import read_text
from conformance._logs.runs import run_folder
from conformance._results.build import of_run
from conformance._results.model import Result, decode, encode

PROPERTY = "conformance"
"""The JUnit property that holds a test's result."""
_MOST_BYTES = 2**28
_EMBEDDED = re.compile(
    r'<script type="application/json" id="conformance-results">(.*?)</script>', re.S
)


def collect(sources: list[Path], outputs: list[Path]) -> list[Result]:
    """A result that several files hold counts once. An earlier merge in `outputs` is no source."""
    skipped, results = {path.resolve() for path in outputs}, dict[str, Result]()
    for source in sources:
        if not source.exists():
            raise CannotJudge(f"there is no {source}.")
        found = [result for path in _paths(source, skipped) for result in _versioned(_read(path))]
        if not found:
            raise CannotJudge(
                f"{source} holds no results. They are in the files of `pytest conformance "
                "--report FILE` or --junitxml, and in the folders of `conformance run`."
            )
        results |= {encode([result]): result for result in found}
    return list(results.values())


def _versioned(results: list[Result]) -> list[Result]:
    """A skipped check never learnt its framework's version, but others in its file may have."""
    known = [x for x in results if x.version]
    for result in (x for x in results if not x.version):
        own = {x.version: x for x in known if result.target.startswith(f"{x.version.split()[0]}_")}
        if len(own) == 1:
            [(result.version, other)] = own.items()
            result.environment = {k: x for k, x in other.environment.items() if k in ("cpu", "gpu")}
    return results


def _paths(source: Path, skipped: set[Path]) -> Iterator[Path]:
    if not source.is_dir():
        yield run_folder(source) or source
        return
    for root, folders, files in os.walk(source):
        if run_folder(Path(root)):
            yield Path(root)
        # A virtual environment has thousands of pages, and none of ours.
        folders[:] = [] if "pyvenv.cfg" in files else sorted(folders)
        pages = (
            Path(root, x) for x in sorted(files) if x.lower().endswith((".html", ".htm", ".xml"))
        )
        yield from (x for x in pages if x.resolve() not in skipped and not x.name.startswith("._"))


def _read(path: Path) -> list[Result]:
    if path.is_dir():
        return of_run(path)
    with path.open("rb") as file:
        start = file.read(2048).replace(b"\0", b"")
    if b"<testsuite" in start:
        return _from_junit(path)
    if b'name="generator" content="train-conformance"' not in start:
        return []
    if not (found := _EMBEDDED.search(read_text(path, _MOST_BYTES))):
        raise CannotJudge(f"{path} is cut off. Write it again.")
    return decode(found[1], path)


def _from_junit(path: Path) -> list[Result]:
    try:
        root = ElementTree.fromstring(read_text(path, _MOST_BYTES).lstrip())
    except ElementTree.ParseError as error:
        raise CannotJudge(
            f"{path} is cut off or is not valid XML ({error}). Write it again."
        ) from None
    own = (x.get("value", "") for x in root.iter("property") if x.get("name") == PROPERTY)
    return [result for text in own for result in decode(text, path)]
