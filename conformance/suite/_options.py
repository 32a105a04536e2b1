"""The suite's command-line options."""

import argparse
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from conformance._core.axes import FULL, PRECISION_NAMES
from conformance._core.errors import CannotJudge
from conformance._core.masking import mask_secrets
from conformance._io.flags import (
    FLAGS,
    RECIPE_FLAGS,
    check_argument,
    flag_of,
    flag_words,
    given_flags,
    needs_own_golden,
)
from conformance._io.guard import Output, guarding, protect
from conformance._io.inputs import golden_part
from conformance._io.ownership import require_replaceable
from conformance._io.protected import golden_inputs, graph_outputs, owning_graphs, setting_inputs
from conformance._io.recipes import BUILT_IN, Recipe, load_recipe
from conformance._io.reproducers.folder import FILES
from conformance._report.files import Outputs
from conformance._runtime.settings import Settings, make_settings
from conformance._search.profiles import Profile, make_profile
from conformance._training.goldens import check_writable, golden_root

SEED = "conformance_seed"
"""Under this key pytest-xdist's workers are told the controller's seed."""
_PREFIX = "conformance_recipe_"
_OWN_NAMES = {x: f"conformance_{x[2:]}" for x in ("--report", "--markdown", "--option")}
"""Other pytest plugins use the plain ones."""
_PYTESTS_JUNIT = rb"<\?xml[^>]*>\s*<testsuites[^>]*>\s*<testsuite "


@dataclass(frozen=True)
class Options:
    settings: Settings
    recipes: dict[Recipe, str]
    """Each with the name or path by which it was given."""
    precisions: tuple[str, ...]
    notes: list[str]
    golden_root: Path
    update: bool
    require_pin: bool
    strict_divergences: bool
    allow_inconclusive: bool
    profile: Profile
    reproducers: Path
    outputs: Outputs
    flags: str
    """The flags that a command needs in order to run a target the same way again."""


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "training conformance")

    def add(*names: str, **given: Any) -> None:
        if given.get("action") != "store_true":
            given["type"] = partial(_converted, names[0], given.get("type", str))
        group.addoption(*names, **given)

    add(
        "--recipe",
        action="append",
        default=[],
        metavar="RECIPE",
        help="a built-in name or a TOML file (repeatable; default: all that are built in)",
    )
    for name, flag in RECIPE_FLAGS.items():
        kind: dict[str, Any] = {"type": flag.type, "metavar": flag.metavar}
        kind = {"action": "store_true"} if flag.type is bool else kind
        add(flag_of(name), *flag.aliases, dest=_PREFIX + name, help=flag.help, **kind)
    for name, (help, metavar, convert, default) in FLAGS.items():
        kind = {"type": convert, "metavar": metavar, "default": default}
        kind |= {"action": "append", "default": []} if default == () else {}
        kind |= {"dest": _OWN_NAMES[name]} if name in _OWN_NAMES else {}
        add(name, help=help, **kind if metavar else {"action": "store_true"})
    add("--update-golden", action="store_true", help="rewrite the selected goldens and pins")
    add("--require-pin", action="store_true", help="fail on a missing pin or on any move")
    add("--strict-divergences", action="store_true", help="fail if a divergence no longer shows")
    add("--ops-profile", choices=("quick", "deep"), default="quick", help="how far `ops` searches")
    add("--ops-seed", type=int, metavar="N", help="default: 0 if quick, and a new one if deep")
    add("--ops-seconds", type=float, metavar="S", help="of random search for each operator")
    add("--reproducers", default="reproducers", metavar="DIR", help="for the failures of `ops`")
    add(
        "--precision",
        action="append",
        default=[],
        choices=PRECISION_NAMES,
        help="run the checks of this precision (repeatable; default: float64 and float32)",
    )


def _converted(flag: str, kind: Callable[[str], object], text: str) -> object:
    try:
        check_argument(flag, text, kind is not str)
        return kind(text)
    except CannotJudge as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text[:80]!r} is not {wanted}.") from None


def read_options(config: pytest.Config) -> Options:
    given = config.option
    for text in config.args:
        check_argument("the path of the tests", text, is_number=False)
    with guarding(_outputs(given)):
        protect(setting_inputs([*given.python, *given.conformance_option]))
        protect(golden_inputs(given.golden_dir))
        options = _read_options(config)
    if not hasattr(config, "workerinput"):
        _claim_outputs(config, options)
    return options


def _claim_outputs(config: pytest.Config, options: Options) -> None:
    """Refuse to replace a user's file. A reproducer's folder is checked when it is written."""
    options.outputs.require_replaceable("--report")
    junit = getattr(config.option, "xmlpath", None)
    # pytest writes it in place, so a device is safe.
    if junit and (path := Path(junit).expanduser()).is_file():
        require_replaceable("--junitxml", path, _PYTESTS_JUNIT)
    stack = ExitStack()
    stack.enter_context(owning_graphs(config.option.dump_graph))
    config.add_cleanup(stack.close)


def _outputs(given: argparse.Namespace) -> Iterator[Output]:
    for flag, name in (
        ("--report", "conformance_report"),
        ("--markdown", "conformance_markdown"),
        ("--junitxml", "xmlpath"),
        ("--log-file", "log_file"),
    ):
        if (path := getattr(given, name, None)) is not None:
            check_argument(flag, path, is_number=False)
            yield Output(flag, Path(path).expanduser())
    for name in FILES:
        found = Path(given.reproducers).expanduser().glob(f"*-*-*/{name}")
        yield from (Output("--reproducers", path) for path in found)
    yield from graph_outputs(given.dump_graph)


def _read_options(config: pytest.Config) -> Options:
    given = config.option
    changes = given_flags({name: getattr(given, _PREFIX + name) for name in RECIPE_FLAGS})
    parts = {x: golden_part(load_recipe(x, changes)) for x in given.recipe or BUILT_IN}
    recipes = {recipe: source for source, (recipe, _) in parts.items()}
    own = needs_own_golden(changes) or any(x.data.path or x.init.weights for x in recipes)
    if own and not given.golden_dir:
        raise CannotJudge(
            "the shipped goldens are not for your data, weights or settings. Name a folder of "
            "your own with --golden-dir, and fill it with --update-golden."
        )
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise CannotJudge("two recipes have the same name. Set another `name` in one of them.")
    root = golden_root(given.golden_dir)
    if given.update_golden:
        check_writable(root)
    seed = getattr(config, "workerinput", {}).get(SEED, given.ops_seed)
    flags = [word for python in given.python for word in ("--python", python)]
    flags += [word for option in given.conformance_option for word in ("--option", option)]
    flags += flag_words(changes) + ["--channels-last"] * given.channels_last
    for flag, value in (
        ("--device", given.device != "cpu" and given.device),
        ("--threads", given.threads),
        ("--golden-dir", given.golden_dir),
    ):
        flags += [flag, str(value)] if value else []
    files = given.conformance_report, given.conformance_markdown
    return Options(
        settings=make_settings(
            given.python,
            given.device,
            given.threads,
            given.worker_timeout,
            given.conformance_option,
            given.dump_graph,
            given.channels_last,
        ),
        recipes=recipes,
        precisions=tuple(x for x in PRECISION_NAMES if x in (given.precision or FULL)),
        notes=[note for _, notes in parts.values() for note in notes],
        golden_root=root,
        update=given.update_golden,
        require_pin=given.require_pin,
        strict_divergences=given.strict_divergences,
        allow_inconclusive=given.allow_inconclusive,
        profile=make_profile(given.ops_profile, seed, given.ops_seconds),
        reproducers=Path(given.reproducers).expanduser(),
        outputs=Outputs(*(x and Path(x).expanduser().absolute() for x in files)),
        flags=shlex.join(mask_secrets(flags)),
    )
