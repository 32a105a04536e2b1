"""Reading a text or a JSON Lines file, and turning it into tokens."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io import hub
from conformance._io.files import read_text
from conformance._io.guard import protect

MOST_BYTES = 2**25
TOKENIZER = "tokenizer.json"
_BYTES, _LARGEST_FOR_BYTES = 256, 1024
_PIECE = 2**16
"""Characters. A tokenizer needs a hundred times its text's memory, so it gets pieces."""
_RECORD = 'a JSON object with a "text", or with a "prompt" and a "completion"'


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str, bool], Any]
    """From a text, and whether it starts a document, to its ids."""
    unit: str


def open_tokenizer(given: str, weights: str, vocabulary: int) -> Tokenizer:
    """The one that is named, or the weights' own. A small model without one reads bytes."""
    source = given or weights
    path = Path(given) if os.path.isfile(given) else source and hub.file_beside(source, TOKENIZER)
    if path:
        return _from_file(path, vocabulary)
    if given or not _BYTES <= vocabulary <= _LARGEST_FOR_BYTES:
        raise CannotJudge(
            f"there is no {TOKENIZER} {f'for {source}' if source else 'to read the text with'}. "
            "Name one, its folder or its model with --tokenizer. Only a vocabulary of "
            f"{_BYTES} to {_LARGEST_FOR_BYTES} reads plain bytes."
        )
    return Tokenizer(lambda text, _: list(text.encode()), "bytes, as there is no tokenizer")


def _from_file(path: Path, vocabulary: int) -> Tokenizer:
    import tokenizers

    protect([path])
    text = read_text(path, 2**26)
    try:
        own = tokenizers.Tokenizer.from_str(text)
    # The library has no class of its own for this.
    except Exception as error:
        raise CannotJudge(f"{path} is no tokenizer ({error}). Save it again.") from None
    own.no_truncation()
    own.no_padding()

    def encode(text: str, first: bool) -> list[int]:
        ids: list[int] = own.encode(text, add_special_tokens=first).ids
        if max(ids, default=0) >= vocabulary:
            raise CannotJudge(
                f"{path} gives the token {max(ids)}, but the model has only {vocabulary}. "
                "Name the model's own with --tokenizer, or raise `model.vocabulary`."
            )
        return ids

    return Tokenizer(encode, "tokens")


def read_documents(path: Path, tokenizer: Tokenizer) -> Iterator[tuple[Array, int]]:
    """Each one's tokens, and how many of them are its prompt. A plain text is one document."""
    if os.path.isdir(path):
        raise CannotJudge(
            f"{path} is a folder. A language model takes one text or JSON Lines file."
        )
    protect([path])
    if "\0" in (text := read_text(path, MOST_BYTES)):
        raise CannotJudge(f"{path} is not text. Unpack it, or name a text or JSON Lines file.")
    for prompt, rest in _records(path, text) if _is_json(path, text) else [("", text)]:
        given = tokenizer.encode(prompt, True) if prompt else []
        pieces = (tokenizer.encode(x, not (i or prompt)) for i, x in enumerate(_pieces(rest)))
        yield np.concatenate([np.array(x, np.int32) for x in (given, *pieces)]), len(given)


def _is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith('{"')


def _records(path: Path, text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line) if line.strip() else {"text": ""}
            parts = (
                ("", record["text"])
                if "text" in record
                else (record["prompt"], record["completion"])
            )
            "".join(parts).encode()
        except (ValueError, LookupError, TypeError, RecursionError):
            raise CannotJudge(f"{path}, line {number}, is not {_RECORD}. Correct it.") from None
        yield parts


def _pieces(text: str) -> Iterator[str]:
    """Cut before the space that starts a word, where tokenizers cut too."""
    start = 0
    for cut in re.compile(r"(?<=\S) (?=\S)").finditer(text, _PIECE):
        if cut.start() - start >= _PIECE:
            yield text[start : cut.start()]
            start = cut.start()
    yield text[start:]
