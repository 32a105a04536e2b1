"""Shows what the workers are doing while a caller waits for them."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any, TextIO

from conformance._core.text import one_line

_FIRST_INTERVAL_SECONDS = 20.0
_LONGEST_INTERVAL_SECONDS = 120.0


class Progress:
    """On a terminal, a line that is redrawn; in a log, a line now and then, ever more rarely."""

    def __init__(self, stream: TextIO | None, after_open_lines: bool = False) -> None:
        """`after_open_lines` if others may have left a line unfinished, as pytest does its dots."""
        self._stream, self._before = stream, "\n" if after_open_lines else ""
        self._interval = _FIRST_INTERVAL_SECONDS
        self._logged = time.monotonic()
        self._drawn = False

    def show(self, text: str) -> None:
        if not self._stream or not text:
            return
        text = one_line(text)
        if self._stream.isatty():
            # Save the cursor, draw without wrapping, and go back: pytest's own line stays whole.
            print(f"\x1b7\x1b[?7l {text}\x1b[K\x1b[?7h\x1b8", end="", file=self._stream, flush=True)
            self._drawn = True
        elif time.monotonic() - self._logged >= self._interval:
            print(f"{self._before}[{text}]", file=self._stream, flush=True)
            self._logged = time.monotonic()
            self._interval = min(2 * self._interval, _LONGEST_INTERVAL_SECONDS)

    def wait(
        self, futures: Collection[Future[Any]], stages: Callable[[], Mapping[str, str]]
    ) -> None:
        try:
            while wait(futures, timeout=0.25).not_done:
                self.show("; ".join(f"{label}: {x}" for label, x in stages().items() if x))
        finally:
            self.clear()

    def clear(self) -> None:
        if self._drawn:
            print("\x1b[K", end="", file=self._stream, flush=True)
            self._drawn = False
