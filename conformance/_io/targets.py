"""Finding targets through the ``conformance.adapters`` entry points."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from conformance._core.axes import AXES
from conformance._core.contract import Adapter, Target
from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._spec.models import all_models

_TAKEN = ("reference", "static", "dynamic", "slow", "ops", "contract")


@dataclass(frozen=True)
class KnownTarget:
    name: str
    adapter: Adapter
    spec: Target

    @property
    def dynamic(self) -> "KnownTarget | None":
        """The target that this static one must agree with: an eager one, unless it names one."""
        own, named = (t for t in all_targets() if t.adapter == self.adapter), self.spec.agrees_with
        found = (t for t in own if (t.spec.mode == named if named else not t.spec.static))
        return next(found, None) if self.spec.static else None


_REFERENCE = Adapter(
    name="reference",
    targets=(Target("reference"),),
    module="conformance._spec.reference.trainer",
    requires="numpy",
    install="Run `pip install numpy`.",
    axes=("ranks", "accumulation"),
    models=tuple(all_models()),
)
REFERENCE = KnownTarget("reference", _REFERENCE, _REFERENCE.targets[0])


@cache
def all_adapters() -> tuple[Adapter, ...]:
    adapters: dict[str, Adapter] = {}
    for entry in entry_points(group="conformance.adapters"):
        if entry.name in adapters:
            raise CannotJudge(f"two installed adapters are named `{entry.name}`. Remove one.")
        try:
            adapters[entry.name] = entry.load()
        except Exception as error:
            raise CannotJudge(
                f"the adapter `{entry.value}` does not load ({error!r}). Reinstall or remove it."
            ) from None
        if problem := next(_problems(adapters[entry.name]), None):
            raise CannotJudge(f"the adapter `{entry.value}` {problem}")
    if not adapters:
        raise CannotJudge("no adapter is installed. Run `pip install -e .` in the clone.")
    return tuple(adapter for _, adapter in sorted(adapters.items()))


def _problems(adapter: object) -> Iterator[str]:
    if not isinstance(adapter, Adapter):
        yield f"is a {type(adapter).__name__}. Point the entry point at a `conformance.Adapter`."
        return
    if (name := adapter.name) in _TAKEN:
        yield f"is named `{name}`, which is one of the suite's own markers. Rename it."
    for key in ("targets", "operators", "options", "axes", "models"):
        if not isinstance(getattr(adapter, key), tuple):
            yield f"has `{key}` that are not a tuple. Write them as `(first, ...)`."
    if not adapter.targets or not all(isinstance(x, Target) for x in adapter.targets):
        yield "needs `targets` to hold at least one `conformance.Target`, and nothing else."
    for axis in (x for x in adapter.axes if x not in AXES):
        yield f"has the unknown axis `{axis}`. {suggest(str(axis), list(AXES))}"
    modes = [target.mode for target in adapter.targets]
    for word in (x for x in (name, *modes) if not re.fullmatch(r"[A-Za-z][\w-]*", x, re.ASCII)):
        yield f"cannot have `{word}` in a pytest marker. Use letters, digits and underscores."
    if len(set(modes)) < len(modes):
        yield "has two targets with one mode. Rename one."
    for target in (x for x in adapter.targets if x.agrees_with not in ("", *set(modes) - {x.mode})):
        yield f"has no other mode `{target.agrees_with}`. Correct `agrees_with`."


@cache
def all_targets() -> tuple[KnownTarget, ...]:
    found = (KnownTarget(f"{a.name}_{t.mode}", a, t) for a in all_adapters() for t in a.targets)
    return (REFERENCE, *found)


def find_target(name: str) -> KnownTarget:
    targets = {target.name: target for target in all_targets()}
    if name not in targets:
        raise CannotJudge(f"there is no target `{name}`. {suggest(name, list(targets))}")
    return targets[name]
