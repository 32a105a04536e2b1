"""Several tables of arrays in one message or file, named ``<kind>:<name>``."""

from collections.abc import Mapping
from typing import Any


def group(arrays: Mapping[str, Any], kind: str) -> dict[str, Any]:
    return {key[len(kind) + 1 :]: x for key, x in arrays.items() if key.startswith(f"{kind}:")}


def named(**groups: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{kind}:{name}": x for kind, own in groups.items() for name, x in own.items()}
