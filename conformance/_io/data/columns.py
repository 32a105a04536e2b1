"""Which column of a list is the path, which the label, and which the split."""

import csv
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Split
from conformance._io.data.splits import EVAL_WORDS, TRAINING_WORDS

WHOLE = re.compile(r"([-+]?[0-9]{1,18})(\.0*)?")
_WORD = re.compile(r'"[^"]*"|\S+')
_LABEL = re.compile(r"(.*[\W_])?(label|class|target|category|标签|类别).*|y|cls", re.IGNORECASE)
_MAX_COLUMNS = 64

IsImage = Callable[[str], bool]


@dataclass
class Columns:
    delimiter: str
    """Empty if cells are separated by spaces, which a path may contain too."""
    path: int
    label: int = -1
    split: int = -1
    splits: dict[str, Split] = field(default_factory=dict)
    """Which of that column's words are trained on, and which one is evaluated."""
    note: str = ""

    def cells(self, line: str, is_image: IsImage) -> list[str]:
        if self.delimiter:
            return _cells(line, self.delimiter)
        words = list(_WORD.finditer(line))
        cells = [word[0].strip('"') for word in words]
        for last in range(self.path, min(len(words), _MAX_COLUMNS)):
            if is_image(path := line[words[self.path].start() : words[last].end()]):
                return [*cells[: self.path], path, *cells[last + 1 :]]
        return cells


def is_heading(line: str) -> bool:
    names = [x for x in re.split(r'[\s,;|"]+', line) if x]
    plain = not any(WHOLE.fullmatch(x) or re.search(r"\.\w{3,4}$", x) for x in names)
    return plain and len(names) > 1 and any(map(_LABEL.fullmatch, names))


def find_path(line: str, *tests: IsImage) -> Columns | None:
    """Find the path column in the first row, trying each test in turn."""
    for is_image in tests:
        for delimiter in "\t,;|":
            if len(cells := _cells(line, delimiter)[:_MAX_COLUMNS]) > 1:
                for index in (x for x, cell in enumerate(cells) if is_image(cell)):
                    return Columns(delimiter, index)
        for index in range(min(len(line.split()), _MAX_COLUMNS)):
            cells = Columns("", index).cells(line, is_image)
            if len(cells) > max(index, 1) and is_image(cells[index]):
                return Columns("", index)
    return None


def find_label(columns: Columns, heading: str, rows: Iterable[list[str]], path: Path) -> None:
    """Set the label and split columns from the heading or the cells. `rows` is not empty."""
    rows = iter(rows)
    first = next(rows)
    numbers = {x: int(own[1]) for x, cell in enumerate(first) if (own := WHOLE.fullmatch(cell))}
    counting, count, words = set(numbers), 0, (*TRAINING_WORDS, *EVAL_WORDS)
    splits = {x: set[str]() for x in range(len(first))}
    for count, row in enumerate(chain([first], rows), start=1):
        counting = {x for x in counting if row[x : x + 1] == [str(numbers[x] + count - 1)]}
        own_words = {x: row[x].lower() for x in splits if x < len(row)}
        splits = {x: splits[x] | {word} for x, word in own_words.items() if word in words}
    for index, seen in splits.items():
        if seen & set(TRAINING_WORDS):
            held_out = [word for word in EVAL_WORDS if word in seen][:1]
            columns.split, columns.splits = index, dict.fromkeys(TRAINING_WORDS, "train")
            columns.splits |= dict.fromkeys(held_out, "eval")
    counting = counting if count > 2 else set()
    candidates = [x for x in numbers if x != columns.path]
    names = _cells(heading, columns.delimiter) if columns.delimiter else heading.split()
    if called := [x for x, name in enumerate(names) if _LABEL.fullmatch(name.strip('"'))]:
        # Such as `image_label` for the path, or `class_name` beside `class_id`.
        candidates = [x for x in called if x in candidates] or called[-1:]
        candidates = [x for x in candidates if names[x].lower() == "label"] or candidates
    elif len(first) > 2:
        if 0 in counting and 0 in candidates:
            candidates.remove(0)
        candidates = [x for x in candidates if "." not in first[x]] or candidates
        after = columns.path + 1
        if len(candidates) == 2 and candidates[0] == after and counting != {after}:
            other = candidates.pop()
            columns.note = f"in {path}, the label is column {after + 1}, and not column {other + 1}"
    if len(candidates) > 1:
        raise CannotJudge(
            f"{path}: columns {' and '.join(str(x + 1) for x in candidates[:4])} could each be "
            "the label. Start the list with a heading that calls one of them `label`."
        )
    columns.label = candidates[0] if candidates else -1


def _cells(line: str, delimiter: str) -> list[str]:
    [row] = csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in row]
