"""The golden folder: reading from it, and updating what was selected."""

import contextlib
import site
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from conformance._core.axes import FULL
from conformance._core.errors import CannotJudge
from conformance._core.locations import CHECKOUT, SHIPPED_GOLDENS
from conformance._io.files import NewerFormat, locked
from conformance._io.goldens.divergences import load_divergences
from conformance._io.goldens.golden import (
    FILE_NAME,
    EnvelopeBounds,
    Golden,
    load_golden,
    save_golden,
)
from conformance._io.recipes import BUILT_IN, Recipe, load_recipe
from conformance._io.runs.run import Trajectory
from conformance._spec.conventions import Conventions
from conformance._training.checks.envelope import findings_outside
from conformance._training.measure import (
    measure_envelope,
    measure_golden,
    reference_request,
    variant_requests,
)
from conformance._training.pool import Pool


def check_writable(root: Path) -> None:
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    if (CHECKOUT is None and root.is_relative_to(SHIPPED_GOLDENS)) or any(
        root.is_relative_to(Path(folder).resolve()) for folder in installed
    ):
        raise CannotJudge(
            f"--update-golden never writes to installed packages ({root}). "
            "Name a folder of your own with --golden-dir."
        )


def golden_root(option: str | Path | None) -> Path:
    return Path(option).expanduser().resolve() if option else SHIPPED_GOLDENS


def split_folder(folder: Path, counts: Mapping[str, object]) -> Path:
    """Such as ``smoke`` or ``smoke/ranks-2``."""
    used = ((key, str(counts.get(key, 1))) for key in ("ranks", "accumulation"))
    return folder / "-".join(f"{key}-{count}" for key, count in used if count != "1")


def _golden_folder(root: Path, recipe: Recipe) -> Path:
    return split_folder(root / recipe.name, recipe.parallel.choices())


class GoldenStore:
    def __init__(self, root: Path, pool: Pool) -> None:
        self.root = root
        self.divergences = load_divergences(root)
        self._pool = pool
        self._goldens: dict[Recipe, Golden] = {}
        self._live: set[tuple[Recipe, str]] = set()

    def folder(self, recipe: Recipe) -> Path:
        """The folder of its pins, however its batches are split."""
        return self.root / recipe.name

    def path(self, recipe: Recipe) -> Path:
        return _golden_folder(self.root, recipe) / FILE_NAME

    def has_golden(self, recipe: Recipe) -> bool:
        return self.path(recipe).exists() or self.path(recipe.unsplit).exists()

    def golden(self, recipe: Recipe, inputs_digest: str = "") -> Golden:
        """A split of the batches that the recipe's golden lacks is measured, and not stored.

        A caller that knows the digest saves the making of the inputs.
        """
        if recipe not in self._goldens:
            if self.has_golden(recipe) and not self.path(recipe).exists():
                self._goldens[recipe] = measure_golden(recipe, self._pool)
                self._live |= {(recipe, dtype) for dtype in FULL}
            else:
                self._goldens[recipe] = self._load(self.root, recipe, inputs_digest)
        return self._goldens[recipe]

    def bounds(self, recipe: Recipe, dtype: str) -> EnvelopeBounds:
        """An envelope that the golden lacks is measured, and not stored."""
        golden = self.golden(recipe)
        if dtype not in golden.envelopes:
            plain = golden.trajectories[()]
            golden.envelopes[dtype] = measure_envelope(recipe, self._pool, dtype, plain)
            self._live.add((recipe, dtype))
        return golden.envelopes[dtype].bounds

    def is_live(self, recipe: Recipe, dtype: str) -> bool:
        return (recipe, dtype) in self._live

    def expected(self, recipe: Recipe, conventions: Conventions) -> Trajectory:
        """The stored variant, or else a live run of the reference."""
        stored = self.golden(recipe).trajectories.get(conventions)
        return stored or self._pool.run(reference_request(recipe, conventions)).trajectory

    def update_golden(
        self, recipe: Recipe, reference_selected: bool, precisions: Iterable[str] = ()
    ) -> str:
        """Once in an invocation, whichever process comes first. Say what happened."""
        state, path = self._pool.scratch / f"update-{recipe.name}", self.path(recipe)
        with locked(state):
            if not (state / "said").exists():
                said = ""
                if reference_selected or not path.exists():
                    said = self._update(recipe, reference_selected)
                if added := self._add_envelopes(recipe, precisions):
                    before = "" if said.endswith("unchanged") else said.removeprefix(f"{path}: ")
                    said = f"{path}: {'; '.join(filter(None, (before, added)))}"
                (state / "said").write_text(said, encoding="utf-8")
            return (state / "said").read_text(encoding="utf-8")

    def _load(self, root: Path, recipe: Recipe, inputs_digest: str = "") -> Golden:
        digest = inputs_digest or self._pool.inputs_digest(recipe)
        return load_golden(_golden_folder(root, recipe), recipe, digest)

    def _add_envelopes(self, recipe: Recipe, precisions: Iterable[str]) -> str:
        if not (wanted := [x for x in precisions if x not in FULL]):
            return ""
        golden = self._load(self.root, recipe)
        if not (lacking := [x for x in wanted if x not in golden.envelopes]):
            return ""
        for dtype in lacking:
            plain = golden.trajectories[()]
            golden.envelopes[dtype] = measure_envelope(recipe, self._pool, dtype, plain)
        save_golden(self.path(recipe).parent, golden)
        return f"added the bounds for {' and '.join(lacking)}"

    def _update(self, recipe: Recipe, reference_selected: bool) -> str:
        path, precisions = self.path(recipe), list[str]()
        built_in = recipe.name in BUILT_IN
        if built_in and self.root == SHIPPED_GOLDENS and recipe.unsplit != load_recipe(recipe.name):
            raise CannotJudge(
                f"this recipe would replace the built-in `{recipe.name}`'s golden. "
                "Give it another `name`, or use --golden-dir."
            )
        if built_in and not reference_selected:
            with contextlib.suppress(CannotJudge):
                save_golden(path.parent, self._load(SHIPPED_GOLDENS, recipe))
                return f"{path}: new, a copy of the shipped golden"
        try:
            old = self._load(self.root, recipe)
            change, precisions = self._movement(old, recipe), list(old.envelopes)
        except NewerFormat:
            raise
        except CannotJudge:
            change = "replaced a stale or damaged golden" if path.exists() else "new"
        if not change:
            return f"{path}: unchanged"
        save_golden(path.parent, measure_golden(recipe, self._pool, precisions))
        return f"{path}: {change}"

    def _movement(self, old: Golden, recipe: Recipe) -> str:
        """Empty if the reference still follows `old` within float64 noise."""
        requests, model = variant_requests(recipe, old.floored), recipe.architecture
        self._pool.start(*requests.values())
        for conventions, request in requests.items():
            if conventions not in old.trajectories:
                return f"added the variant {' + '.join(conventions)}"
            now, before = self._pool.run(request).trajectory, old.trajectories[conventions]
            if findings := findings_outside(model, now, before, old.envelopes["float64"].bounds):
                first, losses = findings[0], np.abs(now.losses - before.losses).max()
                return (
                    f"moved, first {first.where} at step {first.step} by {first.error:.1e}; "
                    f"the losses by up to {losses:.1e}"
                )
        return ""
