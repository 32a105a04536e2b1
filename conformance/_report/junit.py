"""JUnit XML, with each result's figures as properties."""

from xml.etree import ElementTree

from conformance._core.text import one_line
from conformance._io.results.result import PROPERTY, Result, encode_one, escaped
from conformance._report.coverage import describe_coverage

_ELEMENTS = {"differs": "failure", "error": "error", "inconclusive": "error", "skipped": "skipped"}


def properties(result: Result) -> list[tuple[str, str]]:
    """The last holds the whole result, for `conformance report`."""
    result = escaped(result)
    found = {"target": result.target, "version": result.version, "recipe": result.recipe}
    found |= {"check": result.check, "dtype": result.dtype, "summary": result.text}
    if result.status != "skipped":
        covered = describe_coverage(result.coverage, result.dtype)
        found |= {"verdict": result.word, "coverage": "\n".join(covered)}
    for first in result.findings[:1]:
        keys: tuple[str, ...] = ("step", "phase", "where", "error", "allowed", "cause")
        found |= {key: str(getattr(first, key)) for key in keys}
    if timing := result.timing:
        keys = ("median_seconds", "ratio", "against", "compile_seconds", "peak_memory_bytes")
        found |= {key: str(getattr(timing, key)) for key in keys}
    found |= result.figures | {PROPERTY: encode_one(result)}
    return [(name, text) for name, text in found.items() if text]


def render(results: list[Result], command: str = "") -> str:
    results = list(map(escaped, results))
    root = ElementTree.Element("testsuites", name=one_line(command))
    tags = [_ELEMENTS.get(result.status) for result in results]
    totals = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    counts = {name: str(tags.count(tag)) for name, tag in totals.items()}
    suite = ElementTree.SubElement(
        root, "testsuite", counts, name="conformance", tests=str(len(results))
    )
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", classname=result.target, name=result.label)
        listed = ElementTree.SubElement(case, "properties")
        for name, value in properties(result):
            ElementTree.SubElement(listed, "property", name=name, value=value)
        if tag := _ELEMENTS.get(result.status):
            ElementTree.SubElement(case, tag, message=result.text).text = result.message
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
