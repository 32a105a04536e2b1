"""``conformance bisect``."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from conformance._cli.audit import audit
from conformance._cli.options import json_option
from conformance._cli.output import print_json, unescaped
from conformance._core.errors import CONFORMS, COULD_NOT_JUDGE, CannotJudge, Skipped

if TYPE_CHECKING:
    from conformance._bisect.check import Check
    from conformance._core.contract import Adapter


@click.command()
@click.argument("script_arguments", metavar="-- ARGS...", nargs=-1, type=click.UNPROCESSED)
@click.option("--releases", nargs=2, metavar="PACKAGE GOOD..BAD", help="search these releases")
@click.option("--commits", metavar="GOOD..BAD", help="search these commits of this repository")
@click.option("--compiler", is_flag=True, help="search inductor's passes and lowerings")
@click.option("--build", metavar="COMMAND", help="a shell command that builds each commit")
@click.option(
    "--with", "extras", multiple=True, metavar="REQUIREMENT", help="install it with each release"
)
@json_option
def bisect(
    script_arguments: tuple[str, ...],
    releases: tuple[str, str] | None,
    commits: str | None,
    compiler: bool,
    build: str | None,
    extras: tuple[str, ...],
    as_json: bool,
) -> int:
    """Find the first release or commit whose verdict differs from GOOD's.

    ARGS is any conformance command that judges, such as `audit train.py`. GOOD is the older end,
    also when you look for a fix. The exit status is 0 if the first was found, and else 2.
    """
    from conformance._bisect.processes import Runner
    from conformance._bisect.session import Session
    from conformance._io.leftovers import scratch_folder
    from conformance._runtime.progress import Progress

    if sum(map(bool, (releases, commits, compiler))) != 1:
        raise click.UsageError("give one of --releases, --commits and --compiler.")
    if build and not commits:
        raise click.UsageError("--build goes with --commits.")
    if extras and not releases:
        raise click.UsageError("--with goes with --releases.")
    check = _check_of(list(script_arguments), releases[0] if releases else "")
    with scratch_folder() as scratch:
        runner = Runner(Progress(unescaped(sys.stderr)))
        session = Session(runner, check, scratch, lambda text: click.echo(text, err=True))
        if releases:
            found = session.of_releases(releases[0], *_ends(releases[1]), extras)
        else:
            found = session.of_commits(*_ends(commits), build) if commits else session.of_compiler()
    if as_json:
        trials = [{"name": k, "verdict": x.word, "text": x.text} for k, x in session.trials.items()]
        print_json(vars(found) | {"trials": trials})
    else:
        click.echo("\n\n".join(filter(None, (found.text, found.finding))))
    return CONFORMS if found.is_exact else COULD_NOT_JUDGE


def _ends(text: str) -> tuple[str, str]:
    good, _, bad = text.partition("..")
    if not good or not bad or bad.startswith("."):
        raise click.UsageError(f"{text} is not a range. Write it as GOOD..BAD.")
    return good, bad


def _check_of(words: list[str], package: str) -> Check:
    from conformance._audit.process import Script
    from conformance._bisect.check import RESULT_FLAGS, Check
    from conformance._io.targets import all_adapters
    from conformance._runtime.settings import make_settings

    command, *options = (words[1:] if words[:1] == ["conformance"] else words) or [""]
    if command not in RESULT_FLAGS:
        raise click.UsageError(
            f"after `--`, give a command that judges: {', '.join(RESULT_FLAGS)}."
        )
    script: list[str] = []
    if command == "audit":
        given = audit.make_context(command, list(options)).params
        script = [given["script"], *given["script_arguments"]]
        options = [x for x in options[: -len(script)] if x != "--"]
    if "--update-golden" in options:
        raise click.UsageError("with --update-golden, each candidate would replace the golden.")
    flags = re.findall(r"(?:^|\0)--python[=\0]([^\0]*)", "\0".join(options))
    settings, others = make_settings(x for x in flags if re.match(r"\w+=", x)), {}
    for known in all_adapters():
        with suppress(Skipped):
            others[f"CONFORMANCE_PYTHON_{known.name.upper()}"] = settings.interpreter(known)
    if command == "audit":
        audited = Script(["-m", *script] if given["is_module"] else script, flags)
        compiles = next((x for x in all_adapters() if x.bisector), None)
        return Check(command, options, ["--", *script], compiles, audited.interpreter(), others)
    adapter = _adapter_of(options, package)
    if not adapter and command not in ("compare", "report"):
        raise CannotJudge(f"name a target in `{command}`'s arguments, such as torch_dynamic.")
    python = others.get(f"CONFORMANCE_PYTHON_{adapter.name.upper()}") if adapter else None
    has_workers = command not in ("compare", "report")
    return Check(
        command, options, [], adapter if has_workers else None, python or sys.executable, others
    )


def _adapter_of(options: list[str], package: str) -> Adapter | None:
    """The framework that the package is named after, or else the first that the options name."""
    from conformance._io.targets import all_adapters, all_targets

    known = {x.name: x for x in all_adapters()}
    named = known | {x.name: x.adapter for x in all_targets() if x.adapter.name in known}
    mentioned = [named[x] for x in re.findall(r"\w+", " ".join(options)) if x in named]
    of_package = [x for x in known.values() if x.name in package.lower()]
    both = [x for x in of_package if x in mentioned]
    return next(iter([*both, *mentioned, *of_package]), None)
