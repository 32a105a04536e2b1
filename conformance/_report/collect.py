"""Finding results: in HTML reports, in JUnit XML, and in the folders of runs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from conformance._core.errors import CannotJudge
from conformance._core.text import one_line
from conformance._io.files import read_start, read_text
from conformance._io.guard import protect
from conformance._io.logs.runs import run_folder
from conformance._io.results.result import PROPERTY, Result, broken_suite, decode, encode, escaped
from conformance._report.build import of_run

_MOST_BYTES = 2**28
_EMBEDDED = re.compile(
    r'<script type="application/json" id="conformance-results">(.*?)</script>', re.S
)
_MERGED = re.compile(r'(<pre id="command">|<testsuites name=")conformance report ')
_PAGE = '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><meta '
_SIGN = 'name="generator" content="train-conformance"'
_XML = '<?xml version="1.0" encoding="utf-8"?><testsuite'
_RUN_FILES = ("run.json", "log.jsonl", "tensors.npz", "checkpoint.safetensors")
_RUN_STARTS = {"run.json": '{"format":', "log.jsonl": '{"kind": "start"'}


def collect(sources: list[Path], outputs: list[Path]) -> list[Result]:
    """A result that several files hold counts once. An earlier merge in `outputs` is no source."""
    try:
        return _collect(sources, {os.path.realpath(path) for path in outputs})
    except CannotJudge as error:
        raise type(error)(one_line(error)) from None


def _collect(sources: list[Path], outputs: set[str]) -> list[Result]:
    results, replaced = dict[str, Result](), list[Path]()
    for source in sources:
        if not source.exists():
            raise CannotJudge(f"there is no {source}.")
        found = []
        for path in _paths(source):
            if path != source and os.path.realpath(path) in outputs:
                replaced.append(path)
            else:
                protect([path / name for name in _RUN_FILES] if path.is_dir() else [path])
                found += _read(path)
        if not found:
            protect(x for x in replaced if not _is_spare(x, results))
            raise CannotJudge(
                f"{source} holds no results. They are in the files of `pytest conformance "
                "--report FILE` or --junitxml, and in the folders of `conformance run`."
            )
        results |= {encode([result]): result for result in found}
    protect(x for x in replaced if not _is_spare(x, results))
    return list(results.values())


def _is_spare(path: Path, results: dict[str, Result]) -> bool:
    """Whether a file that lies among the sources may be written over: a merge, or none of ours."""
    own = _read(path) if path.stat().st_size else []
    if not own or _MERGED.search(text := read_text(path, _MOST_BYTES)):
        return True
    # An earlier release's JUnit file does not say that it is a merge.
    return "<testsuites><" in text and all(encode([x]) in results for x in own)


def _versioned(results: list[Result]) -> list[Result]:
    """A skipped check never learnt its framework's version, but others in its file may have."""
    known = [x for x in results if x.version]
    for result in (x for x in results if not x.version):
        own = {x.version: x for x in known if result.target.startswith(f"{x.version.split()[0]}_")}
        if len(own) == 1:
            [(result.version, other)] = own.items()
            result.environment = {k: x for k, x in other.environment.items() if k in ("cpu", "gpu")}
    return results


def _paths(source: Path) -> Iterator[Path]:
    if not source.is_dir():
        yield run_folder(source) or source
        return
    seen = set()
    for root, folders, files in os.walk(source, onerror=_unreadable, followlinks=True):
        # A virtual environment has thousands of pages, and none of ours.
        again = (real := os.path.realpath(root)) in seen
        folders[:] = [] if again or "pyvenv.cfg" in files else sorted(folders)
        seen.add(real)
        if run_folder(Path(root)):
            yield Path(root)
        else:
            for name in sorted(set(files) & set(_RUN_STARTS)):
                _require_more_than(Path(root, name), _RUN_STARTS[name])
        pages = (
            Path(root, x) for x in sorted(files) if x.lower().endswith((".html", ".htm", ".xml"))
        )
        yield from (x for x in pages if not x.name.startswith("._"))


def _unreadable(error: OSError) -> None:
    raise CannotJudge(f"cannot search {error.filename}: {error.strerror}. Name the folders in it.")


def _start(path: Path) -> str:
    """A crash may leave zeros, or half a character."""
    return read_start(path).replace("\0", "").strip("\ufffd")


def _require_more_than(path: Path, *starts: str) -> None:
    """A file that ends before it can say what it is may have held a failure."""
    found = "".join(_start(path).split())
    if any("".join(start.split()).startswith(found) for start in starts):
        problem = "is cut off" if found else "is empty"
        raise CannotJudge(f"{path} {problem}. Write it again, or remove it.")


def _read(path: Path) -> list[Result]:
    return _versioned([escaped(x) for x in (of_run(path) if path.is_dir() else _from_file(path))])


def _from_file(path: Path) -> list[Result]:
    if "<testsuite" in (start := _start(path)):
        return _from_junit(path)
    if _SIGN not in start:
        _require_more_than(path, _PAGE + _SIGN, _XML)
        return []
    if not (found := _EMBEDDED.search(read_text(path, _MOST_BYTES))):
        raise CannotJudge(f"{path} is cut off. Write it again.")
    return decode(found[1], path) or [broken_suite(f"{path} is of a run that judged nothing")]


def _from_junit(path: Path) -> list[Result]:
    try:
        root = ElementTree.fromstring(read_text(path, _MOST_BYTES).lstrip())
    except ElementTree.ParseError as error:
        raise CannotJudge(
            f"{path} is cut off or is not valid XML ({error}). Write it again."
        ) from None
    own = (x.get("value", "") for x in root.iter("property") if x.get("name") == PROPERTY)
    results = [result for text in own for result in decode(text, path)]
    # Such a test broke before it had a result.
    for case in root.iter("testcase"):
        ours = re.match(
            r"(conformance\.)?suite\.test_", case.get("classname") or case.get("name", "")
        )
        failed = any(x.tag in ("error", "failure") for x in case)
        if ours and failed and case.find(f".//property[@name='{PROPERTY}']") is None:
            results.append(broken_suite(f"{case.get('name')} ended without a result: see {path}"))
    return results
