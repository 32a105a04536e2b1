"""Results from verdicts and from saved runs."""

import math
import shlex
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from conformance._core.axes import describe_axes
from conformance._core.masking import mask_secrets
from conformance._core.text import one_line
from conformance._core.verdict import Verdict
from conformance._io.logs.runs import run_history
from conformance._io.results.result import STATUSES, Chart, Result
from conformance._io.runs.run import RunInfo, load_info, perplexity
from conformance._report import charts
from conformance._report.messages import describe_briefly, describe_failure
from conformance._spec.models import all_models, find_model


def this_command() -> str:
    return one_line(shlex.join(["conformance", *mask_secrets(sys.argv[1:])]))


def describe_environment(
    result: Result, versions: Mapping[str, str], device: str, platform: Mapping[str, str]
) -> None:
    names = (name for name in versions if result.target.startswith(name))
    result.version = next((f"{name} {versions[name]}" for name in names), "")
    result.environment = {"device": device, **versions, **platform}
    result.axes = describe_axes(platform)
    result.environment["train-conformance"] = version("train-conformance")


def fill(result: Result, verdict: Verdict, info: RunInfo | None, command: str) -> Result:
    if info:
        describe_environment(result, info.versions, info.device, info.platform)
        result.environment["ran as"] = info.evidence
    result.status, result.coverage = STATUSES[verdict.word], verdict.coverage
    result.text, result.command = describe_briefly(verdict), command
    result.message = "" if verdict.conforms else describe_failure(verdict)
    result.findings, result.divergences = verdict.findings, verdict.divergences
    result.charts = list(
        charts.verdict_charts(
            verdict,
            find_model(info.model, info.config) if info and info.model in all_models() else None,
        )
    )
    if shares := [share for own in verdict.layers.values() for share in own.values()]:
        result.figures["largest share of a bound"] = f"{max(shares):.3g}"
    if (curves := verdict.curves) and curves.expected:
        gaps = [abs(a - b) for a, b in zip(curves.found, curves.expected, strict=False)]
        largest = max(gaps, key=lambda gap: math.inf if math.isnan(gap) else gap)
        result.figures["largest loss difference"] = f"{largest:.3g}"
    return result


def of_verdict(verdict: Verdict, info: RunInfo | None, command: str = "") -> Result:
    result = Result(verdict.target, verdict.recipe, verdict.check, verdict.dtype)
    result.notices = verdict.notices
    return fill(result, verdict, info, command)


def of_run(folder: Path) -> list[Result]:
    """Its verdicts, and one more result for its curves."""
    info = load_info(folder) if (folder / "run.json").exists() else None
    history = run_history(folder, info)
    result = Result(folder.name, "", "run", "", "error", "it has not ended")
    if info:
        result = Result(info.target, info.recipe, "run", info.dtype, command=info.command)
        describe_environment(result, info.versions, info.device, info.platform)
        result.status = "ok" if info.verdicts else "skipped"
        result.text = f"{len(info.losses):,} steps" + ", not judged" * (not info.verdicts)
        if not info.finite:
            result.status, result.text = "differs", "a loss is NaN or infinite"
        for last in info.evaluations[-1:]:
            result.figures = {"top-1": f"{last.top1:.1%}", "top-5": f"{last.top5:.1%}"}
            result.figures |= {"perplexity": f"{perplexity(last.loss):.5g}"} if info.config else {}
    losses = charts.line(result.target, history.losses.steps, history.losses.values)
    gaps = {f"from {name}": x for name, x in history.differences.items()}
    others = charts.history_charts({result.target: history}, gaps)
    result.charts = [Chart(title="Loss", lines=[losses]), *others]
    return (
        [*(of_verdict(x, info, info.command) for x in info.verdicts), result] if info else [result]
    )
