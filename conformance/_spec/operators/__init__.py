"""The specification of each operator test. A module here is found by itself."""

import importlib
import pkgutil
from functools import cache

from conformance._spec.search_space import SearchSpace


@cache
def all_operators() -> dict[str, SearchSpace]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{x}") for x in names if not x.startswith("_"))
    found = (x for module in modules for x in vars(module).values() if isinstance(x, SearchSpace))
    return {operator.name: operator for operator in found}
