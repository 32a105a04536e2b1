"""What a user asks of a model check, and what is wrong with that."""

import os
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
    inputs: str = ""
    loss: str = ""
    against_loss: str = ""
    optimizer: str = ""
    against_optimizer: str = ""
    convert: str | Path = ""
    names: Mapping[str, str] = field(default_factory=dict)
    dtype: str | None = None
    golden_dir: str | Path | None = None
    update_golden: bool = False

    @property
    def inputs_are_a_file(self) -> bool:
        return bool(self.inputs) and not _FACTORY.fullmatch(self.inputs)

    @property
    def functions(self) -> dict[str, str]:
        """By flag. One that is not given is empty."""
        names = ("model", "against_model", "loss", "against_loss", "optimizer", "against_optimizer")
        found = {f"--{name.replace('_', '-')}": getattr(self, name) for name in names}
        return found | {"--inputs": "" if self.inputs_are_a_file else self.inputs}

    def validate(self, recipe: Recipe) -> None:
        for flag, spec in self.functions.items():
            source = spec.rpartition(":")[0]
            if (spec or flag == "--model") and not _FACTORY.fullmatch(spec):
                own = find_target(self.target).adapter
                takes = "model" in flag and "model" in own.options and Path(spec).is_file()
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
        if not self.against and (self.against_loss or self.against_optimizer or self.convert):
            raise CannotJudge(
                "--against-loss, --against-optimizer and --convert need the trusted model itself. "
                "Name it with --against and --against-model."
            )
        if self.against and bool(self.optimizer) != bool(self.against_optimizer):
            raise CannotJudge("--optimizer and --against-optimizer go together. Give both.")
        if self.convert and os.path.lexists(self.convert):
            raise CannotJudge(
                f"--convert would replace {self.convert}. Remove it, or name another."
            )
        if Path(self.convert).suffix == ".safetensors":
            raise CannotJudge(
                "--convert writes the framework's own format. Name a .pdparams or .pt file, or a "
                "folder for OneFlow."
            )
        if self.update_golden and not self.golden_dir:
            raise CannotJudge("--update-golden needs --golden-dir, a folder of your own.")
        if recipe.parallel.shards > 1 or self.dtype not in (None, "float32", "float64"):
            raise CannotJudge(
                "--model takes whole batches, in float32 or float64. Drop --ranks, --accumulate "
                "and the mixed precision."
            )
        if recipe.config:
            raise CannotJudge(
                f"{recipe.name} is a built-in language model. For yours, use `smoke` and --inputs."
            )
        if recipe.init.weights:
            raise CannotJudge(
                "--weights are for built-in models. Load yours in the trusted factory."
            )
