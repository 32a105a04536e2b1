"""This process's part in `DataParallel`."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import paddle

from conformance import Refused, Setup


class _Wrapped(paddle.nn.Layer):
    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        # A layer as an attribute would have its parameters counted a second time.
        self._function = partial(function)

    def forward(self, *arguments: Any) -> Any:
        return self._function(*arguments)


class Replica:
    """With one rank, `forward` is the function itself."""

    def __init__(self, model: Any, function: Callable[..., Any], setup: Setup) -> None:
        self.rank, self._alone = 0, setup.ranks == 1
        self.forward: Any = function
        if self._alone:
            return
        kind, _, index = setup.device.replace("cuda", "gpu").partition(":")
        if kind == "cpu":
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        else:
            os.environ.setdefault(f"FLAGS_selected_{kind}s", index or "0")
        paddle.distributed.init_parallel_env()
        if (found := paddle.distributed.get_world_size()) != setup.ranks:
            raise Refused(
                f"Paddle counts {found} ranks, not {setup.ranks}. Start them with its own launcher."
            )
        self.rank = paddle.distributed.get_rank()
        self.forward = paddle.DataParallel(_Wrapped(model, function))

    def averaging(self, on: bool) -> Any:
        return nullcontext() if on or self._alone else self.forward.no_sync()
