"""``divergences.toml``: where each framework is known to follow another convention."""

from pathlib import Path
from typing import Literal

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from conformance._errors import CannotJudge
from conformance._locations import SHIPPED_GOLDENS
from conformance._reference.conventions import CONVENTIONS
from conformance._runs.run import RunInfo
from conformance._toml import read_toml, suggest

FORMAT = 1
FILE_NAME = "divergences.toml"


class Divergence(msgspec.Struct, frozen=True, kw_only=True):
    convention: str
    framework: str
    versions: str
    devices: tuple[Literal["cpu", "cuda"], ...]
    targets: tuple[str, ...] = ()
    """None named means all of the framework's."""
    dtypes: tuple[Literal["float32", "float64"], ...] = ("float32", "float64")
    kind: Literal["convention", "defect"]
    summary: str
    upstream: str = ""
    reproduction: str
    """A script for people to run. The suite never does."""
    prints: str
    should_print: str

    @property
    def line(self) -> str:
        return f"{self.framework}: {self.summary}" + f" ({self.upstream})" * bool(self.upstream)

    def covers(self, run: RunInfo) -> bool:
        try:
            version = Version(run.versions.get(self.framework, "")).base_version
        except InvalidVersion:
            return False
        return (
            version in SpecifierSet(self.versions)
            and run.device.partition(":")[0] in self.devices
            and run.dtype in self.dtypes
            and (not self.targets or run.target in self.targets)
        )


class _File(msgspec.Struct):
    format: int = FORMAT
    divergence: list[Divergence] = []


def load_divergences(golden_dir: Path) -> list[Divergence]:
    """The folder's own list, or else the shipped one."""
    path = golden_dir / FILE_NAME
    path = path if path.exists() else SHIPPED_GOLDENS / FILE_NAME
    divergences = read_toml(path, _File, FORMAT).divergence
    for entry in divergences:
        if entry.convention not in CONVENTIONS:
            hint = suggest(entry.convention, list(CONVENTIONS))
            raise CannotJudge(f"{path}: unknown convention `{entry.convention}`. {hint}")
        try:
            SpecifierSet(entry.versions)
        except InvalidSpecifier:
            raise CannotJudge(
                f'{path}: `versions = "{entry.versions}"` is not a range such as ">=3.0, <4".'
            ) from None
    return divergences
