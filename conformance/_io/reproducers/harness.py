"""The part of a reproducer that is the same for every framework."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.expectation import Expectation, compare


def main(prepare: Callable[[dict[str, Any]], Callable[[dict[str, Any]], Any]]) -> int:
    """Run one operator on the stored tensors. Return 1 if it differs from the float64 result."""
    folder = Path(__file__).parent
    case = json.loads((folder / "case.json").read_text(encoding="utf-8"))
    tensors = np.load(folder / "tensors.npz")
    print(case["title"], flush=True)
    found = prepare(case["call"])({name: tensors[f"input/{name}"] for name in case["inputs"]})
    expected = {
        x: Expectation(tensors[f"value/{x}"], tensors[f"allowed/{x}"]) for x in case["results"]
    }
    wrong = compare(expected, found)
    for text in wrong.values():
        print(f"differs: {text}")
    if not wrong:
        print("agrees: alone, the operator is right")
    return int(bool(wrong))
