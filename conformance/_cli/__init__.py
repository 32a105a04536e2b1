"""The ``conformance`` command. Each command imports what it needs, so that --help is quick."""

import signal
import sys
import traceback

import click

from conformance._cli.audit import audit
from conformance._cli.bench import bench
from conformance._cli.bisect import bisect
from conformance._cli.checks import Checked
from conformance._cli.compare import compare
from conformance._cli.diagnose import diagnose
from conformance._cli.doctor import doctor
from conformance._cli.export import export
from conformance._cli.output import Escaping, print_json
from conformance._cli.report import report
from conformance._cli.run import run
from conformance._cli.suite import test
from conformance._core.errors import COULD_NOT_JUDGE, CannotJudge
from conformance._core.masking import without_secrets


@click.group(
    cls=Checked,
    commands=[test, doctor, export, run, diagnose, audit, bisect, compare, report, bench],
)
@click.help_option("-h", "--help")
@click.version_option(package_name="train-conformance")
def cli() -> None:
    """Tell whether PyTorch, PaddlePaddle and OneFlow train ResNet-50 and transformers the same way.

    Exit status: 0 conforms, 1 differs, 2 inconclusive or could not judge.
    """


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(cli.main(prog_name="conformance", standalone_mode=False))
    except click.ClickException as error:
        error.show(Escaping(sys.stderr))
        message = error.format_message()
    except (CannotJudge, OSError, click.Abort) as error:
        message = str(error) or "interrupted."
        click.echo(f"error: {message}", Escaping(sys.stderr), color=True)
    except Exception as error:
        # Python's own exit status, 1, would mean "differs".
        traceback.print_exc()
        message = f"train-conformance itself failed, so nothing was judged: {error!r}"
        click.echo(f"error: {message}", Escaping(sys.stderr), color=True)
    if "--json" in sys.argv:
        from conformance._core.coverage import best

        message = without_secrets(message, sys.argv[1:])
        print_json({"error": message, "verdict": "inconclusive", "coverage": best([])})
    sys.exit(COULD_NOT_JUDGE)
