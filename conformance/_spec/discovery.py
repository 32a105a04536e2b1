"""Finding the entries of a package's modules, so that a new file needs no registering."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def entries(package: str, kind: type[T]) -> Iterator[T]:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        values = vars(importlib.import_module(f"{package}.{module.name}")).values()
        yield from (x for x in values if isinstance(x, kind))
