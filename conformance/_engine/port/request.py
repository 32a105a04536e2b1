"""What a user asks of a model check, and what is wrong with that."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.recipes import Recipe
from conformance._io.targets import find_target

_FACTORY = re.compile(r"(\w+(\.\w+)*|.+\.py):\w+(\.\w+)*")


@dataclass(frozen=True, kw_only=True)
class PortRequest:
    target: str
    model: str
    python: str = ""
    against: str = ""
    against_model: str = ""
    against_python: str = ""
    names: Mapping[str, str] = field(default_factory=dict)
    dtype: str | None = None
    golden_dir: str | Path | None = None
    update_golden: bool = False

    def validate(self, recipe: Recipe) -> None:
        for flag, spec in (("--model", self.model), ("--against-model", self.against_model)):
            source = spec.rpartition(":")[0]
            if (spec or flag == "--model") and not _FACTORY.fullmatch(spec):
                own = find_target(self.target).adapter
                takes = "model" in own.options and Path(spec).is_file()
                file = f" For a model's file, use --option {own.name}.model=FILE." * takes
                raise CannotJudge(
                    f"{flag} must name a factory, as MODULE:FUNCTION or FILE.py:FUNCTION.{file}"
                )
            if source.endswith(".py") and not Path(source).is_file():
                raise CannotJudge(f"{flag}: there is no file {source}. Correct the path.")
        if bool(self.against) != bool(self.against_model):
            raise CannotJudge("--against and --against-model go together. Give both.")
        if not self.against and (self.update_golden or self.against_python or not self.golden_dir):
            raise CannotJudge(
                "name the trusted model with --against and --against-model; or, to judge by a "
                "golden that it left, give only --golden-dir."
            )
        if self.update_golden and not self.golden_dir:
            raise CannotJudge("--update-golden needs --golden-dir, a folder of your own.")
        if recipe.parallel.shards > 1 or self.dtype not in (None, "float32", "float64"):
            raise CannotJudge(
                "--model takes whole batches, in float32 or float64. Drop --ranks, --accumulate "
                "and the mixed precision."
            )
        if recipe.config:
            raise CannotJudge(f"--model takes images, and {recipe.name} has text. Use `smoke`.")
        if recipe.init.weights:
            raise CannotJudge(
                "--weights are for built-in models. Load yours in the trusted factory."
            )
