"""Nothing but numbers: one a line, or a list as Python, NumPy or a framework prints it."""

import re

import numpy as np

from conformance._core.contract import Array
from conformance._io.logs import text
from conformance._io.logs.cells import is_number, is_placeholder, to_values
from conformance._io.logs.parsed import ParsedLog, Rows, sample

_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*|^```.*", re.MULTILINE)
_WRAPPING = re.compile(
    r"\b(?:dtype|device|grad_fn|requires_grad|place|shape|stop_gradient)\s*=\s*"
    r"(?:\w*\([^)]*\)|\[[^]]*\]|[^,)]*)|(?<![\w.])[A-Za-z_][\w.]*\s*[(=]"
)
_LIST_START = re.compile(r"\s*([A-Za-z_][\w.]*\s*[:=]\s*)?([A-Za-z_][\w.]*\s*)?[\[(]")
_PUNCTUATION = str.maketrans("[](),;'\"", " " * 8)
_MAX_TITLE_LINES = 5


def is_list(head: list[str]) -> bool:
    start = _COMMENT.sub("", "\n".join(head))[:2000]
    if not (found := _LIST_START.match(start)):
        cells = start.strip().split(",")
        return len(cells) > 2 and all(is_number(x) and "\n" not in x.strip() for x in cells[:-1])
    if re.match(r"(\s*\w+\s*[:=]\s*\S+\s*\n){2}", start):
        return False  # "loss: [2.3]" on each line.
    cells = _bare(start[found.end() :]).split()
    return bool(cells) and all(is_number(x) or x == "..." for x in cells[:-1] or cells)


def opens_list(head: list[str]) -> bool:
    """Whether the first line opens a bracket and does not close it."""
    first = next((line for line in head if _COMMENT.sub("", line).strip()), "")
    return bool(_LIST_START.match(first)) and _has_open_bracket(first)


def first_number_line(head: list[str]) -> int | None:
    """Where the numbers start, if the file has one number a line under at most a short title."""
    rows = [(n, x) for n, x in enumerate(head, 1) if _COMMENT.sub("", x).strip()]
    numeric = [is_number(_cell(line)) for _, line in rows]
    first = numeric.index(True) if True in numeric else len(rows) + _MAX_TITLE_LINES + 1
    if first > _MAX_TITLE_LINES or sum(numeric) * 2 <= len(rows) - first:
        return None
    titled = not all(is_placeholder(_cell(line)) for _, line in rows[:first])
    return rows[first * titled][0]


def read_lines(log: ParsedLog, first_line: int) -> None:
    log.format, done = "one number a line", 0
    for chunk in text.chunks(log.path):
        lines = _uncommented(text.decoded(chunk)).removesuffix("\n").split("\n")
        kept = [i for i, line in enumerate(lines) if line.strip() and done + i + 1 >= first_line]
        last = _cell(lines[kept[-1]]) if kept and not chunk.endswith(b"\n") else None
        if last is not None and not is_number(last) and not is_placeholder(last):
            log.note_cut_line(done + kept.pop() + 1)
        _enter(log, [_cell(lines[i]) for i in kept], np.array(kept) + done + 1)
        done += len(lines)


def read_list(log: ParsedLog) -> None:
    log.format, log.unit = "a list", "item"
    content = _uncommented(text.decoded(text.whole(log.path)))
    if len(re.findall(r"^\s*[A-Za-z_][\w.]*\s*[:=]\s*[\w.]*[\[(]", content[: 2**20], re.M)) > 1:
        raise log.error(1, "the file holds several lists. Keep one, or save them as JSON.")
    start = _LIST_START.match(content)
    if re.search(r"[\[(]\s*[\d.]+\s*,\s*[\d.]+\s*[\])]\s*,\s*[\[(]", content[:2000]):
        raise log.error(1, "the list holds pairs. Keep the losses alone, or save it as JSON.")
    cells = _bare(content[start.end() if start else 0 :]).split()
    if "..." in cells:
        raise log.error(cells.index("...") + 1, "the list was printed in part. Print all of it.")
    if cells and _has_open_bracket(content):
        cut = not content.rstrip().endswith(",")
        cells = cells[: len(cells) - cut]
        log.notes.append("the list is cut off" + ", and its last item was left out" * cut)
    _enter(log, cells, np.arange(len(cells)) + 1)


def _has_open_bracket(content: str) -> bool:
    return sum(map(content.count, "[(")) > sum(map(content.count, "])"))


def _uncommented(content: str) -> str:
    return _COMMENT.sub("", content) if "#" in content or "```" in content else content


def _bare(content: str) -> str:
    wrapped = "(" in content or "=" in content
    return (_WRAPPING.sub(" ", content) if wrapped else content).translate(_PUNCTUATION)


def _cell(line: str) -> str:
    return line.strip(' \t,;"')


def _enter(log: ParsedLog, cells: list[str], lines: Array) -> None:
    if cells:
        values, texts = to_values(log, "loss", cells, lines)
        log.add("loss", Rows(lines, values)).digits.see(sample(texts))
