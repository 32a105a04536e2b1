"""Setting a Paddle script's weights, and seeing how it shares them among ranks."""

import gc
import re
from collections.abc import Callable
from typing import Any

import paddle

from conformance_paddle._audit_kit import Kit


class Controls:
    def __init__(self, follower: Any) -> None:
        self._kit, self._follower = Kit(), follower
        self.write, self.loss_is_scaled = self._kit.write, True
        self._replicated: set[int] = set()

    def seed(self, number: int) -> None:
        paddle.seed(number)

    def random_state(self) -> bytes:
        return repr(self._kit.random_state()[1]).encode()

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, self._kit.parameter_type)

    def rank(self) -> tuple[int, int]:
        if not paddle.distributed.is_initialized():
            return 0, 1
        return paddle.distributed.get_rank(), paddle.distributed.get_world_size()

    def follow_traffic(self, traffic: Any) -> None:
        """Its collectives are made in C++, out of sight."""

    def see_loss(self, loss: Any) -> None:
        name = loss.grad_fn.name() if loss.grad_fn else ""
        self.loss_is_scaled = bool(re.match("scale|divide|multiply", name, re.IGNORECASE))

    def survey(self) -> None:
        objects = gc.get_objects() if self.rank()[1] > 1 else ()
        wrappers = (x for x in objects if issubclass(type(x), paddle.DataParallel))
        spanning = (x for x in wrappers if x.group.nranks == self.rank()[1])
        self._replicated = {id(y) for x in spanning for y in x.parameters()}

    def is_gathering(self) -> bool:
        return False

    def lasting(self, tensor: Any) -> Any:
        return tensor

    def sharing(self, tensor: Any) -> str:
        if tensor.is_dist():
            return "other"
        return "replicated" if id(tensor) in self._replicated else ""

    def mesh(self, tensor: Any) -> list[int]:
        return []

    def partial(self, tensor: Any) -> None:
        return None

    def shard(self, tensor: Any, of_gradient: bool = False) -> None:
        return None

    def on_gradient(self, tensor: Any, seen: Callable[[Any], None]) -> Callable[[], Any]:
        def hook(gradient: Any) -> None:
            with self._follower.inside():
                if (values := self._kit.read(gradient)) is not None:
                    seen(values)

        return self._kit.hook(tensor, hook)
