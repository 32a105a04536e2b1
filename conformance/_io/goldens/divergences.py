"""``divergences.toml``: where each framework is known to depart from the reference."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from conformance._core.axes import stored_as
from conformance._core.coverage import Phase
from conformance._core.errors import CannotJudge
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._core.text import suggest
from conformance._core.verdict import Finding
from conformance._io.runs.run import RunInfo
from conformance._io.targets import all_adapters
from conformance._io.toml import read_toml
from conformance._spec.conventions import CONVENTIONS
from conformance._spec.operators import all_operators

FORMAT = 1
FILE_NAME = "divergences.toml"

Value = bool | int | float | str
Condition = dict[str, Value | list[Value | list[int]]]
"""Holds if each option or fact has that value, one of those, or is in a range such as ">= 16"."""


class Place(msgspec.Struct, frozen=True):
    phase: Phase
    where: str
    """A layer or a tensor, in which * stands for any text."""
    cause: str = ""
    """Part of the cause that the finding must have."""


class Divergence(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """Without `excuses`, `fails_at` or `workaround`, a convention that the reference can follow."""
    framework: str
    versions: str
    devices: tuple[Annotated[str, msgspec.Meta(pattern=r"^(?!gpu$)[a-z]\w*$")], ...]
    every_device: bool | tuple[str, ...] = False
    """It lies in code that all devices share: for each of its targets, or for those named."""
    targets: tuple[str, ...] = ()
    """None named means all of the framework's."""
    dtypes: tuple[Literal["float32", "float64", "bfloat16", "float16"], ...] = ()
    """None named means all."""
    kind: Literal["convention", "defect"]
    summary: str
    upstream: str = ""
    operators: tuple[str, ...] = ()
    """The operator tests that it concerns."""
    when: tuple[Condition, ...] = ()
    """It applies if any of these holds, or if there are none."""
    excuses: tuple[str, ...] = ()
    """The results that may be wrong; "error" if the framework may raise; "crash"; or "race"."""
    message: str = ""
    """Part of the error's text."""
    case: dict[str, Value | list[int]] | None = None
    """The first operator's minimal case: the options that differ from their simplest."""
    varies: bool = False
    """It depends on the processor or on the state of memory, so its absence is no news."""
    fails_at: tuple[Place, ...] = ()
    """A check of training that first goes wrong at one of these still fails, and cites it."""
    workaround: str = ""
    """How the adapter keeps clear of it."""
    reproduction: str
    """A script for people to run. The suite never does."""
    prints: str
    should_print: str

    @property
    def line(self) -> str:
        return f"{self.framework}: {self.summary}" + f" ({self.upstream})" * bool(self.upstream)

    def concerns(self, target: str, versions: Mapping[str, str], device: str) -> bool:
        try:
            version = Version(versions.get(self.framework, "")).base_version
        except InvalidVersion:
            return False
        shared = self.every_device
        anywhere = shared if isinstance(shared, bool) else target in shared
        return (
            version in SpecifierSet(self.versions)
            and (anywhere or device.partition(":")[0] in self.devices)
            and (not self.targets or target in self.targets)
        )

    def covers(self, run: RunInfo) -> bool:
        """Whether a training run may follow it. No excuse reaches that far."""
        return (
            self.name in CONVENTIONS
            and not (self.excuses or self.fails_at or self.workaround)
            and self._holds_for(run)
        )

    def may_explain(self, run: RunInfo, finding: Finding) -> bool:
        return self._holds_for(run) and any(
            place.phase == finding.phase
            and fnmatchcase(finding.where, place.where)
            and place.cause in finding.cause
            for place in self.fails_at
        )

    def _holds_for(self, run: RunInfo) -> bool:
        in_dtype = not self.dtypes or bool({run.dtype, stored_as(run.dtype)} & set(self.dtypes))
        return in_dtype and self.concerns(run.target, run.versions, run.device)


class _File(msgspec.Struct):
    format: int = FORMAT
    divergence: list[Divergence] = []


def divergences_path(golden_dir: Path) -> Path:
    """The folder's own list, or else the shipped one."""
    path = golden_dir / FILE_NAME
    return path if path.exists() else SHIPPED_GOLDENS / FILE_NAME


def divergence_lists(golden_dir: Path) -> dict[Path, list[Divergence]]:
    """The folder's, then each adapter's own."""
    lists = {(path := divergences_path(golden_dir)): _read(path)}
    for adapter in (x for x in all_adapters() if x.divergences):
        lists[path] = own = _read(path := Path(adapter.divergences))
        for entry in (x for x in own if x.framework != adapter.name):
            raise CannotJudge(
                f"{path}: `{entry.name}` is about `{entry.framework}`, but this list is the "
                f"{adapter.name} adapter's. Correct `framework`."
            )
    return lists


def load_divergences(golden_dir: Path) -> list[Divergence]:
    return [entry for own in divergence_lists(golden_dir).values() for entry in own]


def _read(path: Path) -> list[Divergence]:
    divergences = read_toml(path, _File, FORMAT).divergence
    frameworks = [adapter.name for adapter in all_adapters()]
    of_operators = {name for x in all_operators().values() for name in x.conventions}
    for entry in divergences:
        # Any other name may belong to an adapter that is not installed here.
        if entry.framework not in frameworks and entry.framework.lower().strip(". ") in frameworks:
            hint = suggest(entry.framework.lower(), frameworks)
            raise CannotJudge(f"{path}: unknown framework `{entry.framework}`. {hint}")
        known = sorted({*CONVENTIONS, *(of_operators if entry.operators else ())})
        described = (entry.operators and entry.excuses) or entry.fails_at or entry.workaround
        if entry.name not in known and not described:
            hint = suggest(entry.name, known)
            keys = "what it `excuses`" if entry.operators else "what it `fails_at`"
            other = f" For another kind of entry, say {keys}."
            raise CannotJudge(f"{path}: unknown convention `{entry.name}`. {hint}{other}")
        try:
            SpecifierSet(entry.versions)
        except InvalidSpecifier:
            raise CannotJudge(
                f'{path}: `versions = "{entry.versions}"` is not a range such as ">=3.0, <4".'
            ) from None
    return divergences
