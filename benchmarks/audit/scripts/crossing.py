"""Runs a script under the audit, and counts the bytes that would cross from a GPU to the host.

    crossing.py SCRIPT [ARGS]

For each update it prints those bytes, and the bytes that the script's own calls read and wrote.
"""

import json
import runpy
import sys
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from conformance_torch._audit.alone import flat
from conformance_torch._audit.calls import Calls, kind_of

# The audit finds a loss function as the first caller outside its own modules.
__name__ = "conformance_crossing"
counts, copy, dispatch = Counter[str](), np.from_dlpack, Calls.__torch_dispatch__


def crossing(tensor: Any) -> Any:
    """Every tensor that the audit reads on the host goes through this."""
    counts["crossed"] += tensor.nbytes
    return copy(tensor)


def counted(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    result = dispatch(self, function, types, args, kwargs)
    is_operator = isinstance(function, torch._ops.OpOverload) and kind_of(function) == "operator"
    if is_operator and self.auditor.active:
        counts["touched"] += sum(x.nbytes for x in flat([args, result]))
    return result


def report(*_: Any) -> None:
    print(json.dumps(counts), flush=True)
    counts.clear()


np.from_dlpack, Calls.__torch_dispatch__ = crossing, counted  # type: ignore[assignment, method-assign]
register_optimizer_step_post_hook(report)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
