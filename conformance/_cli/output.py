"""Exit statuses and JSON output."""

import json
from collections.abc import Iterable

from conformance._errors import COULD_NOT_JUDGE, DIFFERS


def exit_status(statuses: Iterable[int]) -> int:
    """A difference that was found outranks a check that could not be made."""
    found = set(statuses)
    return DIFFERS if DIFFERS in found else max(found, default=COULD_NOT_JUDGE)


def print_json(document: object) -> None:
    from conformance._runs.run import jsonable

    print(json.dumps(jsonable(document), indent=2))
