"""The specification of each operator test. A module here is found by itself."""

import importlib
import pkgutil
from functools import cache

from conformance._operators._spec import Operator


@cache
def all_operators() -> dict[str, Operator]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{x}") for x in names if not x.startswith("_"))
    found = (x for module in modules for x in vars(module).values() if isinstance(x, Operator))
    return {operator.name: operator for operator in found}
