"""The flags that pytest and the command line share: their help, and what no flag takes."""

from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from conformance._core.errors import CannotJudge

DEFAULT_TIMEOUT = 1200.0
LONGEST_TIMEOUT = 2e6
"""The system waits no longer at a time, so any longer --worker-timeout means this: 23 days."""
_LARGEST = {"--seed": 2**32 - 1, "--ops-seed": 2**64 - 1, "--threads": 4096}
_LARGEST_OTHER = 10**9


class Flag(NamedTuple):
    help: str
    metavar: str = ""
    """Empty for a switch."""
    type: type = str
    default: Any = None
    """A tuple, if the flag is repeatable."""


FLAGS = {
    "--allow-inconclusive": Flag("exit with 0 if the verdict is inconclusive"),
    "--python": Flag(
        "the interpreter that has a framework (repeatable)", "FRAMEWORK=PATH", str, ()
    ),
    "--device": Flag(
        "cpu (the default), cuda, cuda:N, or a vendor's name such as xpu:0", "DEVICE", str, "cpu"
    ),
    "--channels-last": Flag("keep the framework's tensors in NHWC order"),
    "--threads": Flag(
        "threads for each worker (default: OMP_NUM_THREADS, else a share of the cores)",
        "N",
        int,
    ),
    "--worker-timeout": Flag(
        "seconds without progress after which a worker counts as hung",
        "SECONDS",
        float,
        DEFAULT_TIMEOUT,
    ),
    "--option": Flag(
        "a setting that an adapter offers (repeatable)", "ADAPTER.NAME=VALUE", str, ()
    ),
    "--dump-graph": Flag("write each static target's graphs to DIR/<target>", "DIR"),
    "--golden-dir": Flag("the folder of goldens and pins", "DIR"),
    "--report": Flag("write one self-contained HTML page", "FILE"),
    "--markdown": Flag("write a summary for a pull request", "FILE"),
}


class RecipeFlag(NamedTuple):
    """A flag that replaces one key of a recipe."""

    key: str
    type: type
    metavar: str
    help: str
    aliases: tuple[str, ...] = ()


RECIPE_FLAGS = {
    "data": RecipeFlag("data.path", str, "PATH", "a folder, archive or list of images; or a text"),
    "weights": RecipeFlag("init.weights", str, "SOURCE", "a checkpoint, or a Hugging Face name"),
    "new_head": RecipeFlag("init.new_head", bool, "", "take all of --weights but the last layer"),
    "classes": RecipeFlag("model.classes", int, "N", "the last layer's outputs"),
    "epochs": RecipeFlag("epochs", int, "N", "stop after this many passes over the data"),
    "steps": RecipeFlag("steps", int, "N", "stop after this many batches"),
    "batch_size": RecipeFlag("data.batch_size", int, "N", "samples in a training batch"),
    "eval_batch_size": RecipeFlag("data.eval_batch_size", int, "N", "samples in an eval batch"),
    "image_size": RecipeFlag("data.image_size", int, "PX", "the side of the model's input"),
    "sequence_length": RecipeFlag("data.sequence_length", int, "N", "tokens in a row of a batch"),
    "tokenizer": RecipeFlag("data.tokenizer", str, "SOURCE", "if it is not that of --weights"),
    "limit": RecipeFlag("data.limit", int, "N", "train on a seeded sample of this many"),
    "eval_limit": RecipeFlag("data.eval_limit", int, "N", "evaluate on a sample of this many"),
    "lr": RecipeFlag("optimizer.learning_rate", float, "X", "learning rate", ("--learning-rate",)),
    "momentum": RecipeFlag("optimizer.momentum", float, "X", "SGD's momentum"),
    "seed": RecipeFlag("seed", int, "N", "of the weights, the order and the augmentation"),
    "ranks": RecipeFlag("parallel.ranks", int, "N", "split each batch over data-parallel ranks"),
    "accumulate": RecipeFlag("parallel.accumulation", int, "N", "micro-batches for each update"),
}


def check_argument(flag: str, text: str, is_number: bool) -> None:
    """`text` is as it was typed. What is no number at all is left to the flag's own type."""
    if not text.strip():
        raise CannotJudge(f"{flag} is empty, as from an unset variable. Give it a value.")
    try:
        number = Decimal(text if is_number else 0)
    except InvalidOperation:
        return
    largest = _LARGEST.get(flag, _LARGEST_OTHER)
    if number.is_finite() and not -largest <= number <= largest:
        shown = text[:24] + "..." * (len(text) > 24)
        raise CannotJudge(f"{flag} {shown} is out of range. It takes no number beyond {largest:,}.")


def needs_own_golden(flags: Mapping[str, Any]) -> bool:
    """A recipe's golden folder serves every way of splitting its batches."""
    return any(not RECIPE_FLAGS[name].key.startswith("parallel.") for name in flags)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of the parsed options, the recipe flags that were given."""
    found = {name: values[name] for name in RECIPE_FLAGS}
    return {name: x for name, x in found.items() if x is not None and x is not False}


def flag_words(flags: Mapping[str, Any]) -> list[str]:
    pairs = ([flag_of(name), *([] if x is True else [str(x)])] for name, x in flags.items())
    return [word for pair in pairs for word in pair]
