"""A standalone script for a layer or an update that replay found wrong."""

from conformance._core.axes import MIXED
from conformance._core.errors import CannotJudge
from conformance._core.verdict import Finding
from conformance._io.reproducers.folder import Reproducer
from conformance._io.runs.run import RunInfo
from conformance._io.targets import KnownTarget
from conformance._worker.replay.isolate import case_key


def finding_reproducer(target: KnownTarget, info: RunInfo, finding: Finding) -> Reproducer:
    key = case_key(finding.phase, finding.where)
    if info.replay is None or key not in info.replay.cases:
        raise CannotJudge(f"the difference at {finding.where} is not one operator's result.")
    if info.dtype in MIXED:
        raise CannotJudge(f"an operator cannot be run alone as it ran under {info.dtype}.")
    if "obstacle" in (case := info.replay.cases[key]):
        raise CannotJudge(f"{finding.where} {case['obstacle']}.")
    title = (
        f"{target.name} {info.versions[target.adapter.name]}, {info.dtype}: {finding.where}, "
        f"{finding.phase}, at step {finding.step} of {info.recipe}"
    )
    options = case["call"]["options"] | {"dtype": info.dtype}
    if "layout" in info.platform and "layout" in options:
        options["layout"] = "nhwc"
    call = case["call"] | {"options": options, "mode": target.spec.mode, "device": info.device}
    return Reproducer(title, call, case["inputs"], case["expected"])
