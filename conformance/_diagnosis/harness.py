"""The part of a reproducer that is the same for every framework."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def main(compute: Callable[[dict[str, Any], list[Any]], Any]) -> int:
    """Run one operator on the stored tensors. Return 1 if it differs from the float64 result."""
    folder = Path(__file__).parent
    case = json.loads((folder / "case.json").read_text(encoding="utf-8"))
    tensors = np.load(folder / "tensors.npz")
    print(case["title"])
    found = compute(case, [np.array(tensors[name], order="C") for name in case["arguments"]])
    expected = tensors["expected"]
    if found.shape != expected.shape:
        print(f"differs: the shape is {found.shape}, but should be {expected.shape}")
        return 1
    excess = np.nan_to_num(np.abs(found - expected) / tensors["allowed"], nan=np.inf)
    at = tuple(int(i) for i in np.unravel_index(np.argmax(excess), expected.shape))
    print(f"element {at} is {found[at]}, and should be {expected[at]}")
    if excess[at] > 1:
        print(f"differs: {excess[at]:.3g} times what rounding can explain")
        return 1
    print("agrees: alone, the operator is right. Look at how the model or its graph uses it.")
    return 0
