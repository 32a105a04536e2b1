"""Keeping the audit's own code and the script's apart, where the one is called from the other.

An error of the audit's must not reach the script. The script's signal handlers must not run inside
the audit, which would take their exceptions for its own, and may undo what they change.
"""

import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_Handler = Callable[[int, FrameType | None], Any]


def describe_failure(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    what = f"{type(error).__name__}: {error}".splitlines()[0]
    return (
        "the audit's own code failed, which is no fault of the script: "
        f"{what:.200} ({last.filename}:{last.lineno})"
    )


class _Place(threading.local):
    in_audit = False

    def __init__(self) -> None:
        self.waiting: list[tuple[_Handler, int]] = []
        """The handlers of signals that came while it was in the audit."""


class _Original:
    """The function that the script called. Its first call is the script's, and is remembered."""

    def __init__(self, function: Callable[..., Any], place: _Place) -> None:
        self.__wrapped__, self._place = function, place
        self.called = False
        self.result: Any = None
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.through(self.__wrapped__, *args, **kwargs)

    def through(self, other: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The same call, made by `other`."""
        if self.called:
            return other(*args, **kwargs)
        self.called, self._place.in_audit = True, False
        try:
            self.result = other(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise
        finally:
            self._place.in_audit = True
        return self.result


class _Deferring:
    """Stands in for one of the script's signal handlers."""

    def __init__(self, handler: _Handler, place: _Place) -> None:
        self.handler, self._place = handler, place

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._place.in_audit:
            self._place.waiting.append((self.handler, number))
        else:
            self.handler(number, frame)


class Shield:
    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self._failed, self._place = failed, _Place()

    def call(self, around: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """``around(function, *args, **kwargs)``, or just the function's own outcome if that fails.

        Within the audit's own code, as in a rerun of a call, an error is left to that code.
        """
        place = self._place
        if place.in_audit:
            return around(function, *args, **kwargs)
        original = _Original(function, place)
        try:
            place.in_audit = True
            try:
                return around(original, *args, **kwargs)
            except Exception as error:
                if error is original.error:
                    raise
                self._failed(error)
            if original.error:
                raise original.error
            return original.result if original.called else original(*args, **kwargs)
        finally:
            # The audit may keep the function for reruns, but must not keep its tensors alive.
            original.called, original.result, original.error = True, None, None
            place.in_audit = False
            while place.waiting:
                handler, number = place.waiting.pop(0)
                handler(number, next(traceback.walk_stack(None))[0])

    def defer_signals(self, on: bool) -> None:
        """While it is on, a signal's handler waits until the audit returns to the script."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.Signals[name] for name in _SIGNALS):
            handler = signal.getsignal(number)
            if isinstance(handler, _Deferring):
                if not on:
                    signal.signal(number, handler.handler)
            elif on and callable(handler):
                signal.signal(number, _Deferring(handler, self._place))
