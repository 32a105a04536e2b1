"""Setting a Paddle script's weights."""

from typing import Any

import paddle

from conformance_paddle._audit_kit import Kit


class Controls:
    def __init__(self) -> None:
        self._kit = Kit()
        self.write = self._kit.write

    def seed(self, number: int) -> None:
        paddle.seed(number)

    def random_state(self) -> bytes:
        return repr(self._kit.random_state()[1]).encode()

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, self._kit.parameter_type)
