"""This process's part in `DistributedDataParallel`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from conformance import Refused, Unavailable


class _Wrapped(torch.nn.Module):
    """DDP goes around the compiled function, as torch recommends."""

    def __init__(self, model: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._function = model, function

    def forward(self, *arguments: Any) -> Any:
        return self._function(*arguments)


class Replica:
    """With one rank, `forward` is the function itself."""

    def __init__(
        self, model: torch.nn.Module, function: Callable[..., Any], ranks: int, device: torch.device
    ) -> None:
        self.rank, self._alone = 0, ranks == 1
        self.forward: Any = function
        if self._alone:
            return
        distributed = torch.distributed
        if not distributed.is_available():
            raise Unavailable(f"torch {torch.__version__} was built without torch.distributed.")
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
        if (found := distributed.get_world_size()) != ranks:
            raise Refused(f"torch counts {found} ranks, not {ranks}. Check WORLD_SIZE.")
        self.rank = distributed.get_rank()
        self.forward = torch.nn.parallel.DistributedDataParallel(_Wrapped(model, function))

    def averaging(self, on: bool) -> Any:
        return nullcontext() if on or self._alone else self.forward.no_sync()
