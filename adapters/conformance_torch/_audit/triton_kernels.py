"""Triton's products of float32 tensors, which use TF32 unless the kernel asks for more."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from conformance_torch._audit import internals

_TF32_PRODUCT = re.compile(r"tt\.dot .*inputPrecision = tf32\b.* : tensor<[\dx]+xf32> \*")


@cache
def _uses_tf32(code: str) -> bool:
    return bool(_TF32_PRODUCT.search(code))


@contextmanager
def noticing_tf32(tell: Callable[[], None]) -> Iterator[None]:
    """Call `tell` after each launch of a kernel that was compiled to such a product."""
    if internals.TRITON not in sys.modules:
        yield
        return
    owner, name = internals.triton_launch()
    original = getattr(owner, name)

    def launch(*args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if _uses_tf32(internals.triton_code(compiled)):
            tell()
        return compiled

    with patch.object(owner, name, internals.dynamo.disable(launch)):
        yield
