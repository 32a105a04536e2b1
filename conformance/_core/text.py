"""Pieces of messages, and escaping users' names so that none acts on a terminal or a report."""

import difflib
import math
import re
import sys
from collections.abc import Iterable

from conformance._core.masking import without_secrets

_CONTROLS = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"
"""With those that reorder a line, and the bytes of a name that is not UTF-8."""
_IN_TEXT, _IN_A_LINE = re.compile(f"[{_CONTROLS}]"), re.compile(f"[\t\n{_CONTROLS}]")


def one_line(name: object) -> str:
    """Each control character as Python spells it, such as ``\\x1b``."""
    return _IN_A_LINE.sub(_spelt, str(name))


def printable(text: str) -> str:
    """Without the command line's secrets. It keeps its lines, but for breaks in an argument."""
    text = without_secrets(text, sys.argv[1:])
    for word in (x for x in sys.argv[1:] if "\n" in x):
        for name in (x for x in re.split("[/=]", word) if "\n" in x and x.strip()):
            text = text.replace(name, one_line(name))
    return _IN_TEXT.sub(_spelt, text)


def _spelt(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def some(names: Iterable[str], most: int = 6, between: str = ", ") -> str:
    """The first few, and how many more there are."""
    listed = list(names)
    more = len(listed) - most
    return between.join(listed[:most]) + f" and {more} more" * (more > 0)


def suggest(word: str, choices: list[str]) -> str:
    """A sentence that points from a mistyped word to the right ones."""
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(choices)}."


def times(what: str, factor: float) -> str:
    """With enough digits to tell the factor from 1."""
    digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)
    return f"the {what} is {factor:.{digits}g} times the trusted one"
