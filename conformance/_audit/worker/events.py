"""Passing on to the listeners what the watchers see of modules, losses, schedules and loaders."""

from collections.abc import Callable
from functools import partial
from typing import Any

from conformance._audit.worker.invariants.streams import Streams
from conformance._audit.worker.listener import Host, ModuleCall
from conformance._core.audit import Loss, Watcher


class Events:
    def __init__(self, audit: Host) -> None:
        self._audit, self.streams = audit, Streams()
        self.running: ModuleCall | None = None
        """The innermost one."""

    def follow(self, watcher: Watcher) -> None:
        if modules := getattr(watcher, "modules", None):
            modules.follow(partial(self._around, watcher, modules))

    def _around(
        self, watcher: Watcher, modules: Any, module: Any, run: Any, args: Any, kwargs: Any
    ) -> Any:
        audit = self._audit
        if audit.is_paused or audit.is_aside or audit.is_stray or audit.failure:
            return run(*args, **kwargs)
        call = ModuleCall(module, self.running, watcher, modules, dict(enumerate(args)) | kwargs)
        audit.tell(lambda x: x.entering(call), always=True)
        self.running = call
        try:
            result = call.result = run(*args, **kwargs)
            audit.tell(lambda x: x.left(call), always=True)
        finally:
            self.running, call.arguments, call.result, call.kept = call.caller, {}, None, {}
            vars(call).pop("output", None)
        return result

    def loss(self, loss: Loss) -> None:
        audit = self._audit
        for modules in (getattr(x, "modules", None) for x in audit.watchers):
            is_theirs = modules and isinstance(loss.prediction, modules.tensor_type)
            if is_theirs and audit.active and not audit.is_aside and not audit.in_backward:
                audit.tell(partial(_tell_loss, loss, modules))

    def cast_reused(self, weight: Any) -> None:
        self._audit.tell(lambda x: x.cast_reused(weight))

    def schedule_stepped(self) -> None:
        if not self._audit.is_paused:
            self._audit.tell(lambda x: x.schedule_stepped(), always=True)

    def fetch(self, fetcher: Any, dataset: Any, run: Callable[[], Any]) -> Any:
        return self.streams.fetch(fetcher, dataset, run) if self._audit.judging else run()


def _tell_loss(loss: Loss, modules: Any, listener: Any) -> None:
    listener.loss(loss, modules)
