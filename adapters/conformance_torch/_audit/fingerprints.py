"""Checksums of a storage's bytes, which show whether anything has written to it."""

from typing import Any

import torch

_COLUMNS, _ROWS = 127, 64
"""A block of 8-byte words, which is summed by column. No axis of a tensor lines up with a prime."""
_BLOCK = 8 * _COLUMNS * _ROWS


class Fingerprint:
    """It is taken and compared by blocks, so a small view of a large storage costs little."""

    def __init__(self, tensor: Any) -> None:
        data = _bytes(tensor)
        self.size, count = len(data), len(data) // _BLOCK
        # What is made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            self._sums = _sums(data, slice(0, count)) if count else None
            self._rest = data[count * _BLOCK :].clone()

    def update(self, tensor: Any, compare: bool) -> bool:
        """Over the span of that view. With `compare`, returns whether that had changed."""
        data, (start, end), changed = _bytes(tensor), span_of(tensor), False
        count = self.size // _BLOCK
        blocks = slice(start // _BLOCK, min(-(-end // _BLOCK), count))
        parts = []
        if self._sums is not None and blocks.start < blocks.stop:
            parts.append((self._sums[blocks], _sums(data, blocks)))
        if end > count * _BLOCK:
            parts.append((self._rest, data[count * _BLOCK :]))
        for kept, now in parts:
            if not compare or not torch.equal(kept, now):
                kept.copy_(now)
                changed = compare
        return changed


def _bytes(tensor: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def span_of(tensor: Any) -> tuple[int, int]:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.storage_offset(), tensor.element_size()
    return start * size, (start + last + 1) * size


def _sums(data: Any, blocks: slice) -> Any:
    words = data[blocks.start * _BLOCK : blocks.stop * _BLOCK].view(torch.int64)
    return words.view(-1, _ROWS, _COLUMNS).sum(1)
