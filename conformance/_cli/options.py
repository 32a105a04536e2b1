"""The options that several commands share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from conformance._flags import DEFAULT_TIMEOUT, HELP

if TYPE_CHECKING:
    from conformance._workers.pool import Pool

Command = Callable[..., int]

json_option = click.option("--json", "as_json", is_flag=True, help="print one JSON document")
golden_dir_option = click.option("--golden-dir", metavar="DIR", help=HELP["--golden-dir"])


def with_pool(command: Command) -> Command:
    """Add the workers' options, and pass the command a `pool` that is closed after it."""

    @click.option("--python", multiple=True, metavar="FRAMEWORK=PATH", help=HELP["--python"])
    @click.option("--device", default="cpu", metavar="DEVICE", help=HELP["--device"])
    @click.option("--threads", type=int, metavar="N", help=HELP["--threads"])
    @click.option(
        "--worker-timeout",
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=HELP["--worker-timeout"],
    )
    @functools.wraps(command)
    def wrapper(
        python: tuple[str, ...], device: str, threads: int | None, worker_timeout: float, **own: Any
    ) -> int:
        with _open_pool(python, device, threads, worker_timeout) as pool:
            return command(pool=pool, **own)

    return wrapper


def _open_pool(*settings: Any) -> Pool:
    from conformance._reports.progress import Progress
    from conformance._workers.pool import Pool
    from conformance._workers.settings import make_settings

    return Pool(make_settings(*settings), Progress(sys.stderr))
