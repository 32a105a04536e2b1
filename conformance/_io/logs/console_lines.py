"""Where the step, the epoch and the metrics stand in one line of a console log.

The input is the line's *shape*: its text with every digit replaced by 0. One analysis then serves
all the lines of that shape.
"""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from conformance._io.logs.cells import PLACEHOLDER
from conformance._io.logs.names import TRAINING, VALIDATION, role, step_rank
from conformance._io.logs.parsed import LineKind
from conformance._io.logs.text import REDRAWN

Extent = tuple[int, int]

_NUMBER = (
    r"[-+]?(?:0{1,3}(?:,000)+(?:\.0+)?|0+,0+(?!\.0|,0)|"
    r"(?:0+\.?0*|\.0+)(?:e[-+]?0+)?|nan|inf(?:inity)?)"
    r"(?=m?s\b|(?!\w|\.\w))"
)
_WRAPPER = (
    r"""(?:(?:[\w.]*tensor|array|np\.float00)\("""
    r"""(?:shape=[^)]*\)[^)]*?,\s*(?=[-\[0ni]))?)?[\["'(#]*"""
)
_PLACEHOLDER = PLACEHOLDER.replace("#", r"\#")
_TOKEN = re.compile(
    rf"""
    (?<![\w./\\-])(?P<key>(?:step|iter|epoch)(?=0)|[a-z_\x80-\xff][\w@/.\x80-\xff-]{{0,63}})
        (?:["']?\s*[:=]\s*|\s+(?:is\s+)?|(?=\[)|(?<=step)|(?<=iter)|(?<=epoch)){_WRAPPER}\s*
        (?:(?P<value>{_NUMBER})(?P<unit>ms\b)?(?:\s*/\s*(?P<total>0+))?|(?:{_PLACEHOLDER})(?!\w))
    |(?:^|[\[(|]|(?<=0):\s)\s*(?P<count>0+)\s*/\s*(?P<of>0+)(?![/0]|\s+00:00)
    |\[(?P<epoch>0+),\s*(?P<step>0+)\]
    |(?<![\w./\\-])(?P<word>[a-z]+)(?![\w/\\-]|\.\w)
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_RELEVANT = re.compile(
    "loss|epoch|acc|top|prec|\xe6\x8d\x9f|step|iter|update|val|test|0 ?/ *0|^ *0+ *[|:] ",
    re.IGNORECASE,
)
_PHASE_BEHIND = re.compile(r"\b(epoch|iter|step)\(([a-z]+)\)", re.IGNORECASE)
_BAR = re.compile(r"%\|[^|]*\|[^[]*\[(?:[^][]|\[[^][]*\])*\](?=[^\s,])")
_LEADING_NUMBER = re.compile(r"\s*\[?(0{1,9})(?:\]|\s*[|:,]\s|\t|\s+(?=\S*loss))", re.IGNORECASE)
_SUMMARY = re.compile(r"\b(final|finished|done|summary|avg|averaged?|mean)\b", re.IGNORECASE)
_BEST = re.compile(r"\bbest\W+\w+\W+$", re.IGNORECASE)
_WORD = re.compile(r"""(?<![a-z_])([a-z_]{0,63}loss)["']?\s*[:=]\s*[a-z/]+|([a-z_\x80-\xff]{2,})""")
_NOT_FINITE = frozenset(("nan", "inf", "infinity"))
_COUNT = 50
"""The rank of "3/100" among counters, after those with a name."""
_ENDS_IN_VALIDATION = re.compile(rf"({'|'.join(VALIDATION)})\W*$", re.IGNORECASE)
_FILLERS = ("info", "debug", "warning", "the", "with", "and", "current", "s", "ms", "it", "batch")


@dataclass(frozen=True)
class Metric:
    qualifier: str
    """A word before the key, as in "avg loss"; or "val", from anywhere in the line."""
    key: Extent
    value: Extent | None
    """None stands for a placeholder."""
    scale: float


@dataclass
class LineFields:
    metrics: list[Metric] = field(default_factory=list)
    step: Extent | None = None
    total: Extent | None = None
    """The steps of an epoch, or of the run."""
    epoch: Extent | None = None
    epochs: Extent | None = None
    """The 4 of "Epoch 1/4"."""
    kind: LineKind = LineKind.UNNUMBERED
    """An unnumbered line may have a `step` too. It counts only if the whole series confirms it."""
    per: str = "line"
    phase: str = ""
    words: frozenset[str] = frozenset()
    nans: int = 0
    """How many of its words are NaN or infinity."""


@lru_cache(2**14)
def analyse(shape: str, chosen: str) -> list[LineFields]:
    """The fields of a line: two sets if it was printed after a progress bar, none if irrelevant."""
    if not _RELEVANT.search(shape) and not (chosen and chosen in shape.lower()):
        return []
    shape = _PHASE_BEHIND.sub(r"\2 \1 ", shape)  # "Epoch(val)" is "val Epoch ", and as long.
    bar = "%|" in shape and not shape.endswith(REDRAWN.decode()) and _BAR.search(shape)
    if not bar:
        return [_analyse(shape, chosen)]
    first = _analyse(shape[: bar.end()], chosen)
    second = _analyse(" " * bar.end() + shape[bar.end() :], chosen, first.phase)
    if second.metrics and not second.step:
        second.step, second.total = first.step, first.total
        second.epoch = second.epoch or first.epoch
    return [first, second]


def _analyse(shape: str, chosen: str, phase: str = "") -> LineFields:
    found = LineFields()
    counters: list[_Counter] = []
    phase_used, word, word_end, first_loss = False, "", -1, len(shape)
    for token in _TOKEN.finditer(shape):
        key = (token["key"] or token["word"] or "").lower()
        value, total = (token.span(x) if token[x] else None for x in ("value", "total"))
        if key in (*VALIDATION, *TRAINING) and token["key"] and role(word) == "loss":
            found.metrics.append(Metric(word, token.span("key"), value, 1.0))  # "loss train: 2.5"
        elif key in (*VALIDATION, *TRAINING):
            phase, phase_used = "val" * (key in VALIDATION), False
            if key in TRAINING and token["word"]:
                word, word_end = token["word"], token.end()
            elif key in TRAINING and shape.startswith((" [", "]["), token.end()):
                found.epoch = found.epoch or value  # "Train: 3 [10/390]"
        elif token["word"]:
            word, word_end = token["word"], token.end()
        elif token["count"]:
            if counters and shape.startswith("0][", token.start() - 2) and not found.epoch:
                last = counters[-1]  # "[3/20][10/390]"
                found.epoch = counters.pop().step if last.rank == _COUNT else None
            counters.append(_Counter(_COUNT, token.span("count"), token.span("of"), "count"))
        elif token["epoch"]:
            found.epoch = token.span("epoch")
            counters.append(_Counter(_COUNT, token.span("step"), None, "count"))
        elif not value and role(key) != "loss" and key != chosen:
            continue
        elif not value and "***" in shape[: token.start()]:
            continue  # "*** Final loss ***"
        elif role(key) == "epoch":
            found.epoch, found.epochs = value, total
        elif role(key) == "step" and value:
            counters.append(_Counter(step_rank(key), value, total, key))
        elif not total:
            adjacent = word_end + 1 == token.start() and shape[word_end] == " "
            own = word if adjacent and word.lower() not in _FILLERS else ""
            if own.lower() in TRAINING and role(key) != "loss":
                own = ""
            elif phase and _BEST.search(shape, max(0, token.start() - 20), token.start()):
                own = "best"
            scale = 1e-3 if token["unit"] else 1.0
            found.metrics.append(Metric(f"{phase} {own}".strip(), token.span("key"), value, scale))
            phase_used = phase_used or bool(role(key))
            first_loss = min(first_loss, token.start()) if role(key) == "loss" else first_loss
    # As in "loss=1.2 split=val". In "loss 1.2, next eval in 5" more follows.
    if phase and not phase_used and _ENDS_IN_VALIDATION.search(shape):
        found.metrics = [replace(x, qualifier=f"val {x.qualifier}".strip()) for x in found.metrics]
    words = [x or y for x, y in _WORD.findall(shape.lower())]
    found.words, found.phase = frozenset(words) - _NOT_FINITE, phase
    found.nans = sum(word in _NOT_FINITE for word in words)
    _count(found, shape, counters, first_loss)
    return found


class _Counter(NamedTuple):
    rank: int
    step: Extent
    total: Extent | None
    name: str


def _count(found: LineFields, shape: str, counters: list[_Counter], first_loss: int) -> None:
    """Choose the line's step counter. Lines with different counters are different series."""
    if counters:
        best = min(counters, key=lambda counter: counter.rank)
        found.step, found.total, found.kind = best.step, best.total, LineKind.NUMBERED
        also = any(x.rank == _COUNT > best.rank and x.step[0] < first_loss for x in counters)
        found.per = best.name + " and count" * also
    elif found.epoch and found.epoch[0] < first_loss:
        found.per = "epoch"
    elif not found.epoch and (number := _LEADING_NUMBER.match(shape)):
        found.step, found.per = number.span(1), "number"
    elif _SUMMARY.search(shape, 0, first_loss):
        found.per = "summary"
    if "%|" in shape:
        found.kind, found.per = LineKind.BAR, "bar"
