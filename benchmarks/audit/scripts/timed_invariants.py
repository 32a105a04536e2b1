"""Runs a script under an audit, and prints the processor time that the invariants took.

timed_invariants.py SCRIPT ARGS
"""

import json
import runpy
import sys
import time
from collections.abc import Callable
from typing import Any

from conformance._audit.worker.invariants.catalogue import INVARIANTS
from conformance._audit.worker.listener import Listener

seconds = 0.0


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        global seconds
        start = time.process_time()
        result = method(*arguments)
        seconds += time.process_time() - start
        return timed(result) if callable(result) else result

    return run


for invariant in INVARIANTS:
    for name in (x for x in vars(Listener) if callable(getattr(Listener, x)) and x[0] != "_"):
        setattr(invariant, name, timed(getattr(invariant, name)))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print(json.dumps({"seconds": seconds}))
