"""What is checked before any command starts: its arguments, and that no output costs a file.

Commands call nothing here. Their parameters are known by name.
"""

import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from conformance._cli.output import Escaping
from conformance._core.errors import CannotJudge
from conformance._io.flags import check_argument
from conformance._io.guard import Output, guarding, protect
from conformance._io.leftovers import remove_abandoned_folders
from conformance._io.protected import golden_inputs, graph_outputs, owning_graphs, setting_inputs

_FOR_EACH_SIDE = ("--loss", "--pattern")
"""Given twice, an empty one leaves its side to the default."""
_NO_LOGS = (".html", ".htm", ".md", ".xml")


class Checked(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        # The suite's arguments are pytest's, and its plugin checks them.
        if name and command and name != "test" and not ctx.resilient_parsing:
            # Or click would drop parts of a name, where they should be spelt out.
            ctx.color = True
            ctx.with_resource(redirect_stdout(Escaping(sys.stdout)))
            ctx.with_resource(redirect_stderr(Escaping(sys.stderr)))
            try:
                own = click.Context(command, ctx, name, **command.context_settings)
                _check_arguments(own, rest)
                given = command.make_context(name, list(rest), ctx).params
                ctx.with_resource(guarding(_outputs(name, given)))
                protect(_inputs(name, given))
                _claim_outputs(ctx, name, given)
            except CannotJudge as error:
                raise click.UsageError(str(error)) from None
            remove_abandoned_folders()
        return name, command, rest


def _check_arguments(context: click.Context, words: list[str]) -> None:
    """As they were typed: once it is a path, an empty one is the current folder."""
    typed = context.command.make_parser(context).parse_args(list(words))[0]
    # A script's arguments are its own.
    for parameter in (x for x in context.command.params if x.name != "script_arguments"):
        is_option = isinstance(parameter, click.Option)
        label = parameter.opts[0] if is_option else parameter.human_readable_name
        number = isinstance(parameter.type, click.types.IntParamType | click.types.FloatParamType)
        value = typed.get(parameter.name or "")
        texts = value if isinstance(value, list | tuple) else [value]
        if label in _FOR_EACH_SIDE and any(texts):
            texts = list(filter(None, texts))
        for text in texts:
            if isinstance(text, str):
                # `compare` has limits of its own.
                check_argument(label, text, number and context.info_name != "compare")


def _outputs(command: str, given: Mapping[str, Any]) -> Iterator[Output]:
    for name in ("html", "markdown", "junit", "trace", "convert"):
        if given.get(name):
            yield Output(f"--{name}", Path(given[name]))
    if folder := given.get("reproducer"):
        from conformance._io.reproducers.folder import FILES

        yield from (Output("--reproducer", folder / name) for name in FILES)
    if folder := given.get("out"):
        yield from (Output("--out", path) for path in _in_out(command, folder, given))
    yield from graph_outputs(given.get("dump_graph"))


def _claim_outputs(context: click.Context, command: str, given: Mapping[str, Any]) -> None:
    """Refuse to replace a user's file. The files of --out are checked by their writers."""
    from conformance._io import trace
    from conformance._io.ownership import NotOurs, OutputFolder, require_replaceable
    from conformance._io.reproducers.folder import FILES
    from conformance._report.files import Outputs

    reports = Outputs(*map(given.get, ("html", "markdown", "junit")))
    try:
        reports.require_replaceable()
        if given.get("trace"):
            require_replaceable("--trace", given["trace"], trace.START)
        if given.get("reproducer"):
            OutputFolder("--reproducer", given["reproducer"]).require_replaceable(FILES)
        context.with_resource(owning_graphs(given.get("dump_graph")))
    except NotOurs:
        # An input must not be moved away, and only its reader knows that it is one.
        _open_inputs(command, given, reports.paths)
        raise


def _open_inputs(command: str, given: Mapping[str, Any], reports: list[Path]) -> None:
    from conformance._io.flags import given_flags
    from conformance._io.inputs import open_feed
    from conformance._io.recipes import load_recipe
    from conformance._io.runs import checkpoint
    from conformance._io.weights import weight_files
    from conformance._report.collect import collect

    if start := given.get("resume_from"):
        protect([start, start / checkpoint.FILE_NAME], unless="--out")
    if "source" in given:
        recipe = load_recipe(given["source"], given_flags(given))
        if recipe.init.weights:
            protect(weight_files(Path(recipe.init.weights)))
        with open_feed(recipe):
            return
    if command == "report":
        collect(list(given["sources"]), reports)


def _in_out(command: str, out: Path, given: Mapping[str, Any]) -> list[Path]:
    if command == "run":
        from conformance._training.run.saved_run import own_files

        return [path for target in given["names"] for path in own_files(out / target)]
    if command == "export":
        from conformance._cli.export import exported_files
        from conformance._io.flags import given_flags

        return exported_files(given["source"], given_flags(given), out)
    return [out / name for name in _compared()]


def _compared() -> list[str]:
    from conformance._compare.export import TEXT_FILE, series_file
    from conformance._io.logs.history import FIGURES

    series = ("loss", *FIGURES, "step seconds", "eval seconds", "parameter difference")
    return [TEXT_FILE, *map(series_file, series)]


def _inputs(command: str, given: Mapping[str, Any]) -> Iterator[Path]:
    """Recipes, data, weights, checkpoints and merged reports are protected by their readers."""
    if given.get("baseline"):
        yield given["baseline"]
    if command == "audit" and given.get("script"):
        yield Path(given["script"])
        for flag in ("against", "resume"):
            with suppress(ValueError):
                yield from map(Path, shlex.split(given.get(flag) or "")[:1])
    if given.get("against_python"):
        yield Path(given["against_python"]).expanduser()
    own = ("model", "loss", "optimizer") if command == "diagnose" else ()
    names = ("inputs", *own, *(f"against_{name}" for name in own))
    for factory in filter(None, map(given.get, names)):
        yield Path(factory)
        source = factory.rpartition(":")[0]
        yield Path(source if source.endswith(".py") else f"{source.replace('.', '/')}.py")
    yield from setting_inputs([*given.get("python", ()), *given.get("option", ())])
    yield from golden_inputs(given.get("golden_dir"))
    if command == "compare":
        for source in filter(None, (*given["sources"], given.get("recipe"))):
            yield from _side(Path(source))


def _side(path: Path) -> Iterator[Path]:
    """One file of a run or a golden stands for its folder, where earlier reports may lie too."""
    from conformance._io.goldens.golden import FILE_NAME

    yield path
    folder = path.parent if path.name in ("run.json", "log.jsonl", FILE_NAME) else path
    if folder.is_dir():
        found = folder.rglob("*") if folder == path else folder.glob("*")
        own = _compared()
        yield from (x for x in found if x.name not in own and x.suffix not in _NO_LOGS)
