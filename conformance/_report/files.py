"""Writing results in the forms that were asked for."""

from dataclasses import dataclass
from pathlib import Path

from conformance._core.text import printable
from conformance._io.files import write_atomically
from conformance._io.results.result import Result


@dataclass(frozen=True)
class Outputs:
    html: Path | None = None
    markdown: Path | None = None
    junit: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.html, self.markdown, self.junit) if path]

    def write(self, results: list[Result], command: str) -> None:
        from conformance._report import html, junit, markdown

        for path, render in (
            (self.html, lambda: html.render(results, command)),
            (self.markdown, lambda: markdown.render(results)),
            (self.junit, lambda: junit.render(results, command)),
        ):
            if path:
                write_atomically(path, render().encode())  # type: ignore[no-untyped-call]


def write_text(path: Path, text: str) -> None:
    """Users' names may be in the text."""
    write_atomically(path, printable(text).encode())
