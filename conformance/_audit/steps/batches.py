"""Whether two runs gave their models the same batch in a step."""

import math
from collections.abc import Sequence

from conformance._audit.steps.activations import compare, joined
from conformance._audit.worker.recording.moments import COUNT, SQUARES, SUM
from conformance._audit.worker.recording.record import Step
from conformance._core.contract import Array


def describe_other_batch(ranks: Sequence[Step], trusted: Step, limit: float) -> str:
    """Empty unless they differ. The order of the rows does not count, nor does padding."""
    for key, expected in trusted.batch.items():
        if (found := joined([x.batch.get(key) for x in ranks])) is None:
            continue
        name = f"the model's {f'argument {key}' if key[0].isdigit() else key}"
        match = compare(found, expected)
        if (match and not match.error > limit) or _is_padding(found - expected):
            continue
        if found[COUNT] == expected[COUNT]:
            return f"{name} has other values"
        return f"{name} has {found[COUNT]:,.0f} elements in all, and not {expected[COUNT]:,.0f}"
    return ""


def _is_padding(surplus: Array) -> bool:
    """The further elements are all equal."""
    return bool(surplus[COUNT]) and math.isclose(
        surplus[SUM] ** 2, surplus[SQUARES] * surplus[COUNT]
    )
