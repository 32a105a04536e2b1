"""Writing results in the forms that were asked for."""

from dataclasses import dataclass
from pathlib import Path

from conformance._io.files import write_atomically
from conformance._io.ownership import require_replaceable, sealed
from conformance._io.results.result import Result

_HTML_START = rb'<!DOCTYPE html>.{0,200}<meta name="generator" content="train-conformance">'
_MARKDOWN_START = rb"### \S+ (Conforms|Differs|Inconclusive)\n\nChecks: "
_JUNIT_START = (
    rb'<\?xml[^>]*>\s*<testsuites[^>]*>\s*<testsuite [^>]*name="conformance"'
    rb'|<\?xml.*<property name="conformance"'
)
"""As `junit.render` writes it, or as pytest does for the suite."""


@dataclass(frozen=True)
class Outputs:
    html: Path | None = None
    markdown: Path | None = None
    junit: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.html, self.markdown, self.junit) if path]

    def require_replaceable(self, html_flag: str = "--html") -> None:
        for flag, path, start in (
            (html_flag, self.html, _HTML_START),
            ("--markdown", self.markdown, _MARKDOWN_START),
            ("--junit", self.junit, _JUNIT_START),
        ):
            if path:
                require_replaceable(flag, path, start)

    def write(self, results: list[Result], command: str) -> None:
        from conformance._report import html, junit, markdown

        self.require_replaceable()
        # A report that people may trim has its seal right after the start that it is known by.
        if self.html:
            write_atomically(self.html, sealed(html.render(results, command), lines_before=5))
        if self.markdown:
            write_atomically(self.markdown, sealed(markdown.render(results), lines_before=4))
        if self.junit:
            xml = junit.render(results, command)
            write_atomically(self.junit, sealed(xml, lines_before=xml.count("\n")))
