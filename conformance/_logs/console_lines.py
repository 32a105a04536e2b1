"""Where the step, the epoch and the figures stand in one line of a console log.

It is given the line's *shape*, in which every digit is 0, so one look serves all lines alike.
"""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from conformance._logs.names import TRAINING, VALIDATION, role, step_rank

Span = tuple[int, int]

_NUMBER = (
    r"[-+]?(?:0{1,3}(?:,000)+(?:\.0+)?|0+,0+(?!\.0|,0)|"
    r"(?:0+\.?0*|\.0+)(?:e[-+]?0+)?|nan|inf(?:inity)?)"
    r"(?=m?s\b|(?!\w|\.\w))"
)
_WRAPPER = (
    r"""(?:(?:[\w.]*tensor|array|np\.float00)\("""
    r"""(?:shape=[^)]*\)[^)]*?,\s*(?=[-\[0ni]))?)?[\["'(#]*"""
)
_TOKEN = re.compile(
    rf"""
    (?<![\w./\\-])(?P<key>(?:step|iter|epoch)(?=0)|[a-z_\x80-\xff][\w@/.\x80-\xff-]{{0,63}})
        (?:["']?\s*[:=]\s*|\s+(?:is\s+)?|(?=\[)|(?<=step)|(?<=iter)|(?<=epoch)){_WRAPPER}\s*
        (?P<value>{_NUMBER})(?P<unit>ms\b)?(?:\s*/\s*(?P<total>0+))?
    |(?:^|[\[(|])\s*(?P<count>0+)\s*/\s*(?P<of>0+)(?![/0]|\s+00:00)
    |\[(?P<lap>0+),\s*(?P<within>0+)\]
    |(?<![\w./\\-])(?P<word>[a-z]+)(?![\w/\\-]|\.\w)
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_TELLING = re.compile("loss|epoch|acc|top|prec|\xe6\x8d\x9f", re.IGNORECASE)
_ENDS_IN_VALIDATION = re.compile(rf"({'|'.join(VALIDATION)})\W*$", re.IGNORECASE)
_FILLERS = ("info", "debug", "warning", "the", "with", "and", "current", "s", "ms", "it", "batch")


@dataclass(frozen=True)
class Figure:
    qualifier: str
    """A word before the key, as in "avg loss"; or "val", from anywhere in the line."""
    key: Span
    value: Span
    scale: float


@dataclass
class Shape:
    figures: list[Figure] = field(default_factory=list)
    step: Span | None = None
    total: Span | None = None
    """The steps of an epoch, or of the run."""
    epoch: Span | None = None


@lru_cache(2**14)
def analyse(shape: str, chosen: str) -> Shape | None:
    if not _TELLING.search(shape) and not (chosen and chosen.split()[-1] in shape.lower()):
        return None
    found = Shape()
    counters: list[tuple[int, Span, Span | None]] = []
    phase, phase_used, word, word_end = "", False, "", -1
    for token in _TOKEN.finditer(shape):
        key = (token["key"] or token["word"] or "").lower()
        if key in (*VALIDATION, *TRAINING):
            phase, phase_used = "val" * (key in VALIDATION), False
        elif token["word"]:
            word, word_end = token["word"], token.end()
        elif token["count"]:
            counters.append((50, token.span("count"), token.span("of")))
        elif token["lap"]:
            found.epoch = token.span("lap")
            counters.append((50, token.span("within"), None))
        elif role(key) == "epoch":
            found.epoch = token.span("value")
        elif role(key) == "step":
            total = token.span("total") if token["total"] else None
            counters.append((step_rank(key), token.span("value"), total))
        elif not token["total"]:
            adjacent = word_end + 1 == token.start() and shape[word_end] == " "
            own = word if adjacent and word.lower() not in _FILLERS else ""
            qualifier = f"{phase} {own}".strip()
            scale = 1e-3 if token["unit"] else 1.0
            found.figures.append(Figure(qualifier, token.span("key"), token.span("value"), scale))
            phase_used = phase_used or bool(role(key))
    # As in "loss=1.2 split=val". In "loss 1.2, next eval in 5" more follows.
    if phase and not phase_used and _ENDS_IN_VALIDATION.search(shape):
        found.figures = [replace(x, qualifier=f"val {x.qualifier}".strip()) for x in found.figures]
    if counters:
        _, found.step, found.total = min(counters, key=lambda counter: counter[0])
    return found
