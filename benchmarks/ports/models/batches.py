"""Inputs for the ports. They need only NumPy."""

from typing import Any

import numpy as np

VOCABULARY, TAGS = 96, 5


def _padded(length: int, seed: int) -> tuple[Any, Any]:
    random = np.random.RandomState(seed)
    mask = np.arange(length) < np.array([length, length - 3, length - 2])[:, None]
    return random.randint(1, VOCABULARY, mask.shape) * mask, mask.astype(np.int64)


def text() -> list[dict[str, Any]]:
    """Two lengths, with padding at the end."""
    drawn = (_padded(length, length) for length in (10, 7))
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}
        for ids, mask in drawn
    ]


def sentence_pairs() -> list[dict[str, Any]]:
    """With half of the labels ignored, as in masked language modelling."""
    found = text()
    for batch in found:
        places = np.indices(batch["labels"].shape)[1]
        batch["token_type_ids"] = (places > 3).astype(np.int64)
        batch["labels"] = np.where(places % 2, batch["labels"], -100)
    return found


def tagged() -> list[dict[str, Any]]:
    drawn = (_padded(length, length) for length in (9, 6))
    return [
        {"words": ids, "lengths": mask.sum(1), "tags": np.where(mask, ids % TAGS, -1)}
        for ids, mask in drawn
    ]


def segmented() -> dict[str, Any]:
    images = np.random.RandomState(0).standard_normal((2, 1, 16, 16))
    return {"images": images, "masks": (images > 0.3).astype(np.float32)}
