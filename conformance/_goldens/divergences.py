"""``divergences.toml``: where each framework is known to depart from the reference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from conformance._errors import CannotJudge
from conformance._locations import SHIPPED_GOLDENS
from conformance._operators import all_operators
from conformance._reference.conventions import CONVENTIONS
from conformance._runs.run import RunInfo
from conformance._targets import all_adapters
from conformance._toml import read_toml, suggest

FORMAT = 1
FILE_NAME = "divergences.toml"

Value = bool | int | float | str
Condition = dict[str, Value | list[Value | list[int]]]
"""Holds if each option or fact has that value, one of those, or is in a range such as ">= 16"."""


class Divergence(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """Unless there are `excuses`, a convention that the reference can follow."""
    framework: str
    versions: str
    devices: tuple[Literal["cpu", "cuda"], ...]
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
        return (
            version in SpecifierSet(self.versions)
            and device.partition(":")[0] in self.devices
            and (not self.targets or target in self.targets)
        )

    def covers(self, run: RunInfo) -> bool:
        """Whether a training run may follow it. No excuse reaches that far."""
        return (
            self.name in CONVENTIONS
            and not self.excuses
            and self.concerns(run.target, run.versions, run.device)
            and (not self.dtypes or run.dtype in self.dtypes)
        )


class _File(msgspec.Struct):
    format: int = FORMAT
    divergence: list[Divergence] = []


def divergences_path(golden_dir: Path) -> Path:
    """The folder's own list, or else the shipped one."""
    path = golden_dir / FILE_NAME
    return path if path.exists() else SHIPPED_GOLDENS / FILE_NAME


def load_divergences(golden_dir: Path) -> list[Divergence]:
    path = divergences_path(golden_dir)
    divergences = read_toml(path, _File, FORMAT).divergence
    frameworks = [adapter.name for adapter in all_adapters()]
    of_operators = {name for x in all_operators().values() for name in x.conventions}
    for entry in divergences:
        # Any other name may belong to an adapter that is not installed here.
        if entry.framework not in frameworks and entry.framework.lower().strip(". ") in frameworks:
            hint = suggest(entry.framework.lower(), frameworks)
            raise CannotJudge(f"{path}: unknown framework `{entry.framework}`. {hint}")
        known = sorted({*CONVENTIONS, *(of_operators if entry.operators else ())})
        if entry.name not in known and not (entry.operators and entry.excuses):
            hint = suggest(entry.name, known)
            other = " For another kind of entry, say what it `excuses`." * bool(entry.operators)
            raise CannotJudge(f"{path}: unknown convention `{entry.name}`. {hint}{other}")
        try:
            SpecifierSet(entry.versions)
        except InvalidSpecifier:
            raise CannotJudge(
                f'{path}: `versions = "{entry.versions}"` is not a range such as ">=3.0, <4".'
            ) from None
    return divergences
