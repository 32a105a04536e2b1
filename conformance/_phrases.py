"""Pieces of messages. Needs only the standard library."""

from collections.abc import Iterable


def some(names: Iterable[str], most: int = 6) -> str:
    """The first few, and how many more there are."""
    listed = list(names)
    more = len(listed) - most
    return ", ".join(listed[:most]) + f" and {more} more" * (more > 0)
