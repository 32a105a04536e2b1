"""Setting a OneFlow script's weights."""

import os
from typing import Any

import oneflow as flow

from conformance_oneflow._audit_kit import Kit


class Controls:
    write = Kit().write

    def __init__(self, follower: Any) -> None:
        self._follower, self._salt = follower, os.urandom(8)

    def seed(self, number: int) -> None:
        flow.manual_seed(number)

    def random_state(self) -> bytes:
        """A generator's state does not show its draws, so no two runs count as drawing alike."""
        return self._salt + str(self._follower.draws).encode()

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, flow.nn.Parameter)
