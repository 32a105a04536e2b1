"""A seeded permutation that takes no memory, and can be entered at any position."""

import hashlib

_ROUNDS = 8


def shuffled(position: int, count: int, key: str) -> int:
    """The number at `position` in the permutation of ``range(count)`` that `key` selects.

    A Feistel network permutes the next power of four. A number that lands beyond `count` goes
    through it again.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    number = position
    while True:
        left, right = divmod(number, 1 << half)
        for turn in range(_ROUNDS):
            digest = hashlib.blake2s(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest, "little")) % (1 << half)
        number = left << half | right
        if number < count:
            return number
