"""The golden folder: reading from it, and updating what was selected."""

import contextlib
import site
from pathlib import Path

import numpy as np

from conformance._errors import CannotJudge
from conformance._files import NewerFormat, locked
from conformance._goldens.divergences import load_divergences
from conformance._goldens.golden import FILE_NAME, Golden, load_golden, save_golden
from conformance._goldens.measure import measure_golden, reference_request, variant_requests
from conformance._judge.envelope import findings_outside
from conformance._locations import CHECKOUT, SHIPPED_GOLDENS
from conformance._recipes import BUILT_IN, Recipe, load_recipe
from conformance._reference.conventions import Conventions
from conformance._runs.run import Trajectory
from conformance._workers.pool import Pool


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


class Store:
    def __init__(self, root: Path, pool: Pool) -> None:
        self.root = root
        self.divergences = load_divergences(root)
        self._pool = pool
        self._goldens: dict[Recipe, Golden] = {}

    def folder(self, recipe: Recipe) -> Path:
        return self.root / recipe.name

    def has_golden(self, recipe: Recipe) -> bool:
        return (self.folder(recipe) / FILE_NAME).exists()

    def golden(self, recipe: Recipe, inputs_digest: str = "") -> Golden:
        """A caller that knows the digest saves the making of the inputs."""
        if recipe not in self._goldens:
            self._goldens[recipe] = self._load(self.root, recipe, inputs_digest)
        return self._goldens[recipe]

    def expected(self, recipe: Recipe, conventions: Conventions) -> Trajectory:
        """The stored variant, or else a live run of the reference."""
        stored = self.golden(recipe).trajectories.get(conventions)
        return stored or self._pool.run(reference_request(recipe, conventions)).trajectory

    def update_golden(self, recipe: Recipe, reference_selected: bool) -> str:
        """Once in an invocation, whichever process comes first. Say what happened."""
        state = self._pool.scratch / f"update-{recipe.name}"
        with locked(state):
            if not (state / "said").exists():
                said = ""
                if reference_selected or not self.has_golden(recipe):
                    said = self._update(recipe, reference_selected)
                (state / "said").write_text(said, encoding="utf-8")
            return (state / "said").read_text(encoding="utf-8")

    def _load(self, root: Path, recipe: Recipe, inputs_digest: str = "") -> Golden:
        digest = inputs_digest or self._pool.inputs_digest(recipe)
        return load_golden(root / recipe.name, recipe, digest)

    def _update(self, recipe: Recipe, reference_selected: bool) -> str:
        path = self.folder(recipe) / FILE_NAME
        built_in = recipe.name in BUILT_IN
        if built_in and self.root == SHIPPED_GOLDENS and recipe != load_recipe(recipe.name):
            raise CannotJudge(
                f"this recipe would replace the built-in `{recipe.name}`'s golden. "
                "Give it another `name`, or use --golden-dir."
            )
        if built_in and not reference_selected:
            with contextlib.suppress(CannotJudge):
                save_golden(path.parent, self._load(SHIPPED_GOLDENS, recipe))
                return f"{path}: new, a copy of the shipped golden"
        try:
            change = self._movement(self._load(self.root, recipe), recipe)
        except NewerFormat:
            raise
        except CannotJudge:
            change = "replaced a stale or damaged golden" if path.exists() else "new"
        if not change:
            return f"{path}: unchanged"
        save_golden(path.parent, measure_golden(recipe, self._pool))
        return f"{path}: {change}"

    def _movement(self, old: Golden, recipe: Recipe) -> str:
        """Empty if the reference still follows `old` within float64 noise."""
        requests = variant_requests(recipe, old.floored)
        self._pool.start(*requests.values())
        for conventions, request in requests.items():
            if conventions not in old.trajectories:
                return f"added the variant {' + '.join(conventions)}"
            now, before = self._pool.run(request).trajectory, old.trajectories[conventions]
            if findings := findings_outside(now, before, old.envelopes["float64"].bounds):
                first, losses = findings[0], np.abs(now.losses - before.losses).max()
                return (
                    f"moved, first {first.where} at step {first.step} by {first.error:.1e}; "
                    f"the losses by up to {losses:.1e}"
                )
        return ""
