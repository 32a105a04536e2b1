"""JUnit XML, with each result's figures as properties."""

import re
from xml.etree import ElementTree

from conformance._reports.coverage import describe_coverage
from conformance._results.collect import PROPERTY
from conformance._results.model import Result, encode_one

_ELEMENTS = {"differs": "failure", "error": "error", "inconclusive": "error", "skipped": "skipped"}
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def properties(result: Result) -> list[tuple[str, str]]:
    """The last holds the whole result, for `conformance report`."""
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


def render(results: list[Result]) -> str:
    root = ElementTree.Element("testsuites")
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
    text = ElementTree.tostring(root, "unicode")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _ILLEGAL.sub("\ufffd", text) + "\n"
