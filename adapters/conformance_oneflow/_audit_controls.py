"""Setting a OneFlow script's weights."""

import os
from typing import Any

import oneflow as flow

from conformance_oneflow._audit_call import make
from conformance_oneflow._audit_kit import dtype_of


class Controls:
    def seed(self, number: int) -> None:
        flow.manual_seed(number)

    def random_state(self) -> bytes:
        """A generator's state does not show its draws, so any pass may have made some."""
        return os.urandom(8)

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, flow.nn.Parameter)

    def write(self, tensor: Any, values: Any) -> None:
        with flow.no_grad():
            tensor.data.copy_(make(values, dtype_of(tensor), str(tensor.device), None, False))
