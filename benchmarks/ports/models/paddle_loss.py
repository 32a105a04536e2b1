"""Cross entropy as PyTorch takes its mean."""

from typing import Any

from paddle.nn import functional as F


def cross_entropy(logits: Any, labels: Any, ignored: int = -100) -> Any:
    """Paddle's own mean counts the ignored labels too, if their index is negative."""
    rows, labels = logits.flatten(0, 1), labels.flatten()
    total = F.cross_entropy(rows, labels, ignore_index=ignored, reduction="sum")
    return total / (labels != ignored).astype(total.dtype).sum()
