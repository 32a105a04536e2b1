"""Hiding the secrets in a command line, before it is printed or stored.

A secret is known by the name of its argument. Where a name may be either, it counts as one:
a report that hides too much can still be shared.
"""

import re
import shlex
from collections.abc import Sequence
from urllib.parse import unquote

MASK = "***"

_ALWAYS_SECRET = re.compile(
    "passw(or)?d|passphrase|secret(?!ar)|credential|authorization"
    "|(api|access|private|license|wandb)key|(api|access|auth|hf|hub)token"
)
"""Searched for in a name without its separators."""
_SECRET_NOUNS = re.compile(r"\w*token|key|pass|pwd?|auth|bearer|cookie|creds|pat|jwt|sig(nature)?")
"""As a name's last word. `tokens` and `tokenizer` are not among them."""
_NOT_THE_VALUE = re.compile("file|path|dir|name|env|var|type")
"""As a name's last word: the argument says where a secret is kept."""
_OF_TRAINING = re.compile(
    "pad|padding|bos|eos|eot|eod|unk|sep|cls|mask|special|start|end|stop|blank|placeholder"
    "|max|min|num|n|per|top|first|last|next|sub"
    "|text|image|audio|label|input|output|target|prompt|completion|feature|column"
    "|metric|monitor|loss|sort|checkpoint|dict|forward|backward|single|two|multi"
)
"""Before one of the nouns, as in ``--pad-token``, ``--label-key`` and ``--two-pass``."""
_NO_VALUE = ("", "true", "false", "none", "null", MASK)

_NAME = r"[A-Za-z_][\w.-]*"
_OPTION = re.compile(rf"--{_NAME}|-[A-Za-z]")
_TAKES_NEXT_WORD = re.compile(rf"--?{_NAME}|[A-Z][A-Z\d]*([._][A-Z\d]+)+")
"""An option, or a key of a yacs configuration such as ``WANDB.API_KEY``."""
_ASSIGNMENT = re.compile(r"([-+~]*[\w./@-]+)=(.*)", re.DOTALL)
_FIELD_NAME = re.compile(rf"""(?<![\w.-])(?P<name>-*{_NAME})\\?["']?\s*(=|:(?!//))\s*""")
_FIELD_VALUE = re.compile(
    r"""(?P<quote>["'])(?P<quoted>(\\.|.)*?)(?P=quote)"""
    r"""|((Bearer|Basic|Token) )?(?P<bare>[^\s,;&"'{}\[\]]+)"""
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+/)([^\s@]*(?:@[^\s/@]*)*)(?=@)")
_URL_TOKEN = re.compile(r"(https?://)([^\s/:@]+)(?=@)")

_SHORTEST_ALONE = 4
"""Of a PIN. A shorter value, such as 1, is more likely to mean something else in free text."""
_SHORTEST_INSIDE_A_WORD = 8
"""Of a password, by NIST SP 800-63B. A shorter value may be part of another word by chance."""


def mask_secrets(words: Sequence[str]) -> list[str]:
    """The command's words, with `MASK` for the value of each argument named like a secret.

    It reads ``--name X``, ``--name=X``, ``a.b.name=X``, fields of JSON and of URLs' queries,
    credentials in URLs, and a whole command that is given as one word.
    """
    return _Masker().command(words)


def without_secrets(text: str, words: Sequence[str]) -> str:
    """Free text, such as an error message, without the values that `mask_secrets` hides."""
    masker = _Masker()
    masked = masker.command(words)
    if not masker.secrets:
        return text
    # Where the command itself is quoted, even the shortest value is known for what it is.
    for before, word, hidden in zip(["", *words], words, masked, strict=False):
        if word != hidden:
            start = f"{before} " if hidden == MASK else ""
            text = text.replace(start + word, start + hidden)
    spellings = {x for secret in masker.secrets for x in _spellings(secret)}
    for spelling in sorted(spellings, key=len, reverse=True):
        if len(spelling) >= _SHORTEST_INSIDE_A_WORD:
            text = text.replace(spelling, MASK)
        elif len(spelling) >= _SHORTEST_ALONE:
            text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", MASK, text)
    return text


def _spellings(secret: str) -> set[str]:
    """As typed, as Python and a shell quote it, and as a URL's reader decodes it."""
    return {secret, repr(secret)[1:-1], secret.replace("'", "'\"'\"'"), unquote(secret)}


def _is_secret(name: str) -> bool:
    parts = [x.lower() for x in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not parts or _NOT_THE_VALUE.fullmatch(parts[-1]):
        return False
    if _ALWAYS_SECRET.search("".join(parts)):
        return True
    of_training = len(parts) > 1 and _OF_TRAINING.fullmatch(parts[-2])
    return bool(_SECRET_NOUNS.fullmatch(parts[-1])) and not of_training


class _Masker:
    """Masks words, and collects the values that it hid."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()

    def command(self, words: Sequence[str]) -> list[str]:
        masked = []
        for before, word in zip(["", *words], words, strict=False):
            is_value = _TAKES_NEXT_WORD.fullmatch(before) and not _OPTION.fullmatch(
                word.partition("=")[0]
            )
            masked.append(self._hide(word) if is_value and _is_secret(before) else self._word(word))
        return masked

    def _hide(self, value: str) -> str:
        if value.lower() in _NO_VALUE:
            return value
        self.secrets |= {value, value.strip("\"'")}
        return MASK

    def _word(self, word: str) -> str:
        assignment = _ASSIGNMENT.fullmatch(word)
        if assignment and _is_secret(assignment[1]):
            # The value may end before the word does, as in ``key=X,lr=0.1``.
            self._fields(word)
            return f"{assignment[1]}={self._hide(assignment[2])}"
        if assignment:
            return f"{assignment[1]}={self._word(assignment[2])}"
        for pattern in (_URL_PASSWORD, _URL_TOKEN):
            word = pattern.sub(lambda found: found[1] + self._hide(found[2]), word)
        return self._fields(self._nested_command(word))

    def _nested_command(self, word: str) -> str:
        try:
            words = shlex.split(word)
        except ValueError:
            words = word.split()
        if len(words) < 2 or word.lstrip().startswith(("{", "[")):
            return word
        masked = self.command(words)
        return word if masked == words else shlex.join(masked)

    def _fields(self, text: str) -> str:
        """Mask ``name=X`` and ``"name": "X"`` wherever they stand in the text."""
        for field in reversed(list(_FIELD_NAME.finditer(text))):
            if _is_secret(field["name"]) and (value := _FIELD_VALUE.match(text, field.end())):
                start, end = value.span("quoted" if value["quote"] else "bare")
                text = text[:start] + self._hide(text[start:end]) + text[end:]
        return text
