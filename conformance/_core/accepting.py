"""``--accept NAME``: what a user means, or cannot change, is reported without failing."""

import shlex
from collections.abc import Iterable, Sequence

from conformance._core.verdict import AuditFinding


class Accepted:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.used: set[str] = set()
        """The names that have matched something."""

    def __bool__(self) -> bool:
        return bool(self._names)

    def covers(self, operator: str, paths: Iterable[str] = (), kind: str = "") -> bool:
        """An operator goes by its full name or its last part, and a module by its class or path.

        A module's path covers all that is inside it.
        """
        full, inside = _plain(operator), [f"{x}." for x in paths if x]
        names = full, full.rpartition(".")[2], kind
        matching = {
            name
            for name in self._names
            if name and (name in names or any(x.startswith(f"{name}.") for x in inside))
        }
        self.used |= matching
        return bool(matching)


def _plain(operator: str) -> str:
    """Without the name, in brackets, under which its differences are listed."""
    return operator.partition(" (")[0]


def accept_flag(operator: str) -> str:
    return f"--accept {shlex.quote(_plain(operator))}" if operator else ""


def describe_accepted(finding: AuditFinding) -> str:
    at = f" at {finding.source}" if finding.source else ""
    return f"accepted: {finding.operator}{at}, {finding.phase}: {finding.cause}"


def describe_suspicion(name: str, text: str, line: str, is_accepted: bool) -> str:
    """The notice of an invariant that the script may break on purpose."""
    if is_accepted:
        return f"accepted: {name} at {line}" if line else f"accepted: {name}"
    text = f"at {line}, {text}" if line else text
    return f"{text}. If that is meant: {accept_flag(name)}"
