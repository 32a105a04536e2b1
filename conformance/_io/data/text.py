"""Reading a text or a JSON Lines file, and turning it into tokens."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io import hub
from conformance._io.data.windows import encode_in_windows
from conformance._io.files import read_text
from conformance._io.guard import protect

MOST_BYTES = 2**25
TOKENIZER = "tokenizer.json"
_BYTES, _LARGEST_FOR_BYTES = 256, 1024
_RECORD = 'a JSON object with a "text", or with a "prompt" and a "completion"'


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str, int], tuple[Array, int]]
    """From a document and its prompt's length, to its ids and how many of them are the prompt's.

    A token that reaches past the prompt is the completion's."""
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
    return Tokenizer(_encode_bytes, "bytes, as there is no tokenizer")


def _encode_bytes(text: str, prompt_length: int) -> tuple[Array, int]:
    return np.frombuffer(text.encode(), np.uint8), len(text[:prompt_length].encode())


def _from_file(path: Path, vocabulary: int) -> Tokenizer:
    import tokenizers

    protect([path])
    text = read_text(path, 2**26)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    # The library has no class of its own for this.
    except Exception as error:
        raise CannotJudge(f"{path} is no tokenizer ({error}). Save it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        # It would skip merges at random, and a recipe's inputs are the same in every run.
        tokenizer.model.dropout = None

    def encode(text: str, prompt_length: int) -> tuple[Array, int]:
        parts, in_prompt, past_prompt = [], 0, not prompt_length
        for ids, ends in encode_in_windows(tokenizer, text):
            if ids.max(initial=0) >= vocabulary:
                raise CannotJudge(
                    f"{path} gives the token {ids.max()}, but the model has only {vocabulary}. "
                    "Name the model's own with --tokenizer, or raise `model.vocabulary`."
                )
            parts.append(ids)
            if not past_prompt:
                beyond = np.flatnonzero(ends > prompt_length)
                past_prompt = len(beyond) > 0
                in_prompt += int(beyond[0]) if past_prompt else len(ids)
        return np.concatenate(parts), in_prompt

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
        # An empty one would still get the tokens that start and end a document.
        if prompt or rest:
            yield tokenizer.encode(prompt + rest, len(prompt))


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
