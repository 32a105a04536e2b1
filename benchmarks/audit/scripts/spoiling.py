"""Runs a script under the audit, and has each result of each call judged again, spoilt.

    spoiling.py SCRIPT [ARGS]

It prints a line of JSON for each spoilt result. The training itself is not changed.
"""

import json
import runpy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance._audit.worker import moves
from conformance._audit.worker.blame import Blame
from conformance._audit.worker.calls import CallJudge
from conformance._audit.worker.ledger import Ledger
from conformance._judge.rounding import quick, relative_error, typical

_BLOCK, _DIGITS = 16, 16
judge, update, random = CallJudge.judge, moves.step_ruling, np.random.default_rng(0)


def spoilt_copies(result: Any, dtype: str) -> Iterator[tuple[str, Any]]:
    """Those that are further from the result than a few roundings, which is all that counts."""
    rows = np.arange(result.size).reshape(-1, result.shape[-1] if result.ndim else 1)
    filled = [x for x in rows if result.flat[x].any()] or rows
    places = {
        "0.3%": rows.ravel(),
        "row": filled[random.integers(len(filled))],
        "block": rows[:, (rows.shape[1] - 1) // _BLOCK * _BLOCK :].ravel(),
    }
    for name, place in places.items():
        copy = np.array(result)
        # A part is spoilt by 0.3% as the judge measures it: of a typical element, if that is more.
        least = 0.0 if name == "0.3%" else typical(result)
        copy.flat[place] += 0.003 * np.copysign(np.maximum(np.abs(copy), least), copy).flat[place]
        if (np.abs(copy - result) > 2 * quick(result.astype(np.float64), dtype)).any():
            yield name, copy


def outcome(real: Any, *arguments: Any) -> str:
    ledger = Ledger(real._ledger.names)
    again = CallJudge(ledger, Blame(ledger))
    again._proved = set(real._proved)
    judge(again, *arguments)
    if ledger.findings:
        return "differs"
    if ledger.ill_conditioned or any(not x.is_sharp for x in ledger.coverage().values()):
        return "inconclusive"
    return "cancels" if any(ledger.evidence.values()) else "conforms"


def spoiling(
    real: Any, phase: str, call: Any, outputs: Any, found: Any = None, overwrite: Any = None
) -> None:
    judge(real, phase, call, outputs, found, overwrite)
    for i, result in enumerate(outputs) if found is None else found.items():
        if result is None or result.dtype.kind != "f" or not result.size:
            continue

        def verdict(x: Any, i: int = i) -> str:
            if found is None:
                return outcome(
                    real, phase, call, [x if j == i else None for j in range(len(outputs))]
                )
            return outcome(real, phase, call, outputs, {i: x})

        before = verdict(result := np.asarray(result))
        for way, copy in spoilt_copies(np.asarray(result), call.dtype):
            line = {"phase": phase, "operator": call.operator, "way": way, "unspoilt": before}
            error = relative_error(copy.astype(float), result.astype(float), by_element=True)
            print(json.dumps(line | {"verdict": verdict(copy), "error": error}), flush=True)


def spoiling_updates(weight: Any, clip: Any, doubt: float, old: Any, new: Any) -> Any:
    """The change of a weight, and each part of the optimizer's new state."""
    for i, result in enumerate(new):
        start = old[0] if i == 0 else np.zeros_like(result)
        change = result.astype(np.float64) - start
        for way, copy in spoilt_copies(change, weight.dtype):
            spoilt = (start + copy).astype(result.dtype)
            # No optimizer can move a weight by less than its last digits.
            if (np.abs(spoilt - result) > _DIGITS * np.spacing(np.abs(result))).any():
                ruling = update(weight, clip, doubt, old, [*new[:i], spoilt, *new[i + 1 :]])
                verdict = "differs" if ruling.outcome.fails else "conforms"
                line = {"phase": "update", "operator": weight.rule["name"], "way": way}
                line |= {"unspoilt": "conforms", "verdict": verdict}
                print(json.dumps(line | {"error": relative_error(copy, change, True)}), flush=True)
    return update(weight, clip, doubt, old, new)


moves.step_ruling = spoiling_updates
CallJudge.judge = spoiling  # type: ignore[assignment]
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
