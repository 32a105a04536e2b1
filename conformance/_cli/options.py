"""The options that several commands share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from conformance._cli.output import unescaped
from conformance._core.axes import PRECISION_NAMES
from conformance._io.flags import (
    FLAGS,
    RECIPE_FLAGS,
    flag_of,
    given_flags,
    needs_own_golden,
)

if TYPE_CHECKING:
    from conformance._io.recipes import Recipe
    from conformance._runtime.settings import Settings
    from conformance._training.checker import Checker
    from conformance._training.pool import Pool

Command = Callable[..., int]

_FILE: dict[str, Any] = {"type": click.Path(dir_okay=False, path_type=Path), "metavar": "FILE"}

json_option = click.option("--json", "as_json", is_flag=True, help="print one JSON document")
reproducer_option = click.option(
    "--reproducer",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="write a standalone script that shows the first finding",
)


def shared(*names: str) -> Callable[[Command], Command]:
    """Add these of the flags that the suite has too."""

    def decorate(command: Command) -> Command:
        for name in reversed(names):
            flag = FLAGS[name]
            kind = flag._asdict() | {"multiple": flag.default == ()}
            own: dict[str, Any] = kind if flag.metavar else {"is_flag": True, "help": flag.help}
            command = click.option(name, **own)(command)
        return command

    return decorate


def dtype_option(default: str) -> Callable[[Command], Command]:
    choices = click.Choice(PRECISION_NAMES)
    return click.option("--dtype", "--precision", type=choices, help=f"default: {default}")


def with_recipe_flags(command: Command) -> Command:
    """Add the flags that replace a recipe's keys, and pass those that were given as `flags`."""

    @functools.wraps(command)
    def wrapper(**values: Any) -> int:
        own = {name: x for name, x in values.items() if name not in RECIPE_FLAGS}
        return command(flags=given_flags(values), **own)

    wrapped: Command = wrapper
    for name, flag in reversed(RECIPE_FLAGS.items()):
        kind: dict[str, Any] = {"type": flag.type, "metavar": flag.metavar}
        kind = {"is_flag": True} if flag.type is bool else kind
        wrapped = click.option(flag_of(name), *flag.aliases, name, help=flag.help, **kind)(wrapped)
    return wrapped


def with_outputs(command: Command) -> Command:
    """Add the flags for a report's forms, and pass them as `outputs`."""

    @click.option("--html", "--report", "html", help=FLAGS["--report"].help, **_FILE)
    @click.option("--markdown", help=FLAGS["--markdown"].help, **_FILE)
    @click.option("--junit", help="write JUnit XML, with the figures", **_FILE)
    @functools.wraps(command)
    def wrapper(html: Path | None, markdown: Path | None, junit: Path | None, **own: Any) -> int:
        from conformance._report.files import Outputs

        return command(outputs=Outputs(html, markdown, junit), **own)

    return wrapper


def with_trace(every_help: str) -> Callable[[Command], Command]:
    """Add the flags for a Chrome trace, and pass `trace` and `trace_every`."""

    def decorate(command: Command) -> Command:
        @click.option("--trace", help="write a Chrome trace, which Perfetto opens", **_FILE)
        @click.option("--trace-every", type=click.IntRange(min=1), metavar="N", help=every_help)
        @functools.wraps(command)
        def wrapper(trace: Path | None, **own: Any) -> int:
            from conformance._io.trace import Trace

            if own["trace_every"] and not trace:
                raise click.UsageError("--trace-every needs --trace FILE.")
            warn = functools.partial(click.echo, err=True)
            return command(trace=trace and Trace(trace, warn), **own)

        return wrapper

    return decorate


def open_checker(pool: Pool, golden_dir: str | None, flags: dict[str, Any]) -> Checker:
    """No shipped golden is for a recipe that flags have changed."""
    from conformance._training.checker import Checker
    from conformance._training.goldens import GoldenStore, golden_root

    lacking = needs_own_golden(flags) and not golden_dir
    root = pool.scratch / "no-goldens" if lacking else golden_root(golden_dir)
    return Checker(pool, GoldenStore(root, pool))


def load_golden_part(source: str, flags: dict[str, Any]) -> Recipe:
    from conformance._io.inputs import golden_part
    from conformance._io.recipes import load_recipe

    recipe, notes = golden_part(load_recipe(source, flags))
    for note in notes:
        click.echo(note, err=True)
    return recipe


def with_settings(command: Command) -> Command:
    """Add the workers' options, and pass them as `settings`."""

    @shared("--python", "--device", "--threads", "--worker-timeout", "--option")
    @functools.wraps(command)
    def wrapper(**own: Any) -> int:
        from conformance._runtime.settings import make_settings

        given = [own.pop(x) for x in ("python", "device", "threads", "worker_timeout", "option")]
        given += [own.pop("dump_graph", None), own.pop("channels_last", False)]
        given.append(_busy_workers(own))
        return command(settings=make_settings(*given), **own)

    return wrapper


def _busy_workers(options: dict[str, Any]) -> int | None:
    """How many workers of this command compute at once, if that is the same from start to end."""
    command = click.get_current_context().info_name
    if command == "run":
        return len(set(options["names"]))
    # The two sides of a port check take turns.
    return 1 if command == "diagnose" and options["model"] else None


def with_pool(command: Command) -> Command:
    """Add the workers' options, and pass the command a `pool` that is closed after it."""

    @with_settings
    @functools.wraps(command)
    def wrapper(settings: Settings, **own: Any) -> int:
        from conformance._runtime.progress import Progress
        from conformance._training.pool import Pool

        with Pool(settings, Progress(unescaped(sys.stderr))) as pool:
            return command(pool=pool, **own)

    return wrapper
