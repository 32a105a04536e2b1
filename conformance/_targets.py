"""Finding targets through the ``conformance.adapters`` entry points."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from conformance import _reference
from conformance._contract import Adapter, Target
from conformance._errors import CannotJudge
from conformance._toml import suggest


@dataclass(frozen=True)
class KnownTarget:
    name: str
    adapter: Adapter
    spec: Target

    @property
    def dynamic(self) -> "KnownTarget | None":
        """The eager target that this static one must agree with."""
        eager = (t for t in all_targets() if t.adapter == self.adapter and not t.spec.static)
        return next(eager, None) if self.spec.static else None


REFERENCE = KnownTarget("reference", _reference.adapter, _reference.adapter.targets[0])


@cache
def all_adapters() -> tuple[Adapter, ...]:
    adapters = {}
    for entry in entry_points(group="conformance.adapters"):
        try:
            adapters[entry.name] = entry.load()
        except Exception as error:
            raise CannotJudge(
                f"the adapter `{entry.value}` does not load ({error!r}). Reinstall or remove it."
            ) from None
    if not adapters:
        raise CannotJudge("no adapter is installed. Run `pip install -e .` in the clone.")
    return tuple(adapter for _, adapter in sorted(adapters.items()))


@cache
def all_targets() -> tuple[KnownTarget, ...]:
    found = (KnownTarget(f"{a.name}_{t.mode}", a, t) for a in all_adapters() for t in a.targets)
    return (REFERENCE, *found)


def find_target(name: str) -> KnownTarget:
    targets = {target.name: target for target in all_targets()}
    if name not in targets:
        raise CannotJudge(f"there is no target `{name}`. {suggest(name, list(targets))}")
    return targets[name]
