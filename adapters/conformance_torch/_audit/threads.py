"""The script's other threads, each of which has dispatch modes of its own."""

import threading
from typing import Any

from conformance_torch._audit import internals
from conformance_torch._audit.calls import Calls


def start_followed(calls: Calls, start: Any, thread: threading.Thread) -> None:
    """Around `Thread.start`. The mode then stays for the thread's life, since a pool's may serve a
    later step. DataParallel's threads last for one call, so outside audited steps they go free."""
    target = getattr(thread, "_target", None)
    is_brief = str(getattr(target, "__module__", "")).startswith("torch.nn.parallel")
    if calls.is_on or not is_brief:
        run = thread.run

        def followed() -> None:
            vars(thread).pop("run", None)
            calls.follow_thread()
            internals.push_mode(calls)
            try:
                run()
            finally:
                internals.pop_mode()

        thread.run = followed  # type: ignore[method-assign]
    start(thread)
