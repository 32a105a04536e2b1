"""The replay check and the graph check: what the worker measured, under the divergence list."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from conformance._core.coverage import PHASES, Coverage, Covered
from conformance._core.verdict import Verdict, in_order
from conformance._io.goldens.divergences import Divergence
from conformance._io.goldens.golden import EnvelopeBounds
from conformance._io.runs.run import ReplayReport, RunInfo
from conformance._judge.tally import Tally
from conformance._spec.models import find_model
from conformance._training.checks import untapped
from conformance._training.checks.golden import cite_defects, new_verdict

_ROUNDING = "rounding alone moves them too far"


def check_replay(
    run: RunInfo, bounds: EnvelopeBounds | None, listed: Sequence[Divergence]
) -> Verdict:
    """`bounds`, the golden's, are needed only where taps changed a static graph's numbers."""
    replay = run.replay
    assert replay is not None
    verdict = _under_list(run, replay, new_verdict(run, "replay", "the reference"), listed)
    findings = in_order(verdict.findings + run.breaches)
    gaps = untapped.judge(replay, bounds, run.dtype)
    # Where the tapped graph is wrong, the untapped one adds nothing.
    earlier = [x for x in gaps.findings if not findings or x.step < findings[0].step]
    verdict.findings = earlier + findings
    phases = [x for x in PHASES if x in replay.checked or (replay.steps and x != "eval")]
    why = "the adapter does not tap every layer" if replay.derived else _rounding(replay)
    verdict.coverage = _coverage(replay, phases, run, "replay", why, gaps.resolutions)
    verdict.doubt = gaps.doubt or ("" if replay.omitted else _lost(run, replay, phases))
    verdict.summary = _summary(replay)
    cite_defects(verdict, run, listed)
    return verdict


def check_graph(run: RunInfo, listed: Sequence[Divergence]) -> Verdict:
    verdict = new_verdict(run, "graph", "the reference on the stable state")
    if (graph := run.graph) is None:
        verdict.doubt = "no step was made from the stable state"
    elif graph.omitted:
        verdict.summary = f"not made: {graph.omitted}"
        verdict.coverage = dict.fromkeys(PHASES, Covered(check="graph", why=graph.omitted))
    else:
        _under_list(run, graph, verdict, listed)
        phases = [x for x in PHASES if x != "update" or x in graph.checked]
        verdict.coverage = _coverage(graph, phases, run, "graph", _rounding(graph), {})
        verdict.doubt = _lost(run, graph, phases)
        verdict.summary = f"{sum(graph.checked.values())} tensors, untapped; {_used(graph)}"
        if graph.findings and untapped.tapped_graph_agrees(run, graph.findings[0].phase):
            verdict.findings[0] = untapped.only_there(graph.findings[0])
        cite_defects(verdict, run, listed)
    return verdict


def _under_list(
    run: RunInfo, measured: ReplayReport, verdict: Verdict, listed: Sequence[Divergence]
) -> Verdict:
    """A convention that the target follows is a finding unless it is listed."""
    covering, followed = {x.name: x for x in listed if x.covers(run)}, measured.conventions
    verdict.divergences = [covering[name].line for name in followed if name in covering]
    verdict.findings = measured.findings + [x for k, x in followed.items() if k not in covering]
    verdict.layers = measured.layers
    verdict.notices += [
        f"`{x.name}` is listed only for {', '.join(x.devices)}. If it holds on {run.device} too, "
        "add that to its `devices` in a divergences.toml of your own"
        for x in listed
        if x.name in set(followed) - set(covering)
        and any(x.covers(msgspec.structs.replace(run, device=device)) for device in x.devices)
    ]
    return verdict


def _coverage(
    measured: ReplayReport,
    phases: Sequence[str],
    run: RunInfo,
    check: str,
    why: str,
    at_best: Mapping[str, float],
) -> Coverage:
    """`at_best` is, by phase, how closely the graph that trains follows the one that was judged."""
    tally = Tally(run.dtype)
    for phase in phases:
        limit = at_best.get(phase, 0.0)
        for name, x in measured.resolutions.get(phase, {}).items():
            tally.judged(phase, max(x, limit), untapped.OTHER_ROUNDING if limit else why, name)
        tally.complete(phase, _evidence(run, phase), "nothing was measured")
    coverage = tally.coverage(check, phases)
    for phase in (x for x in phases if measured.omitted and not measured.resolutions.get(x)):
        coverage[phase] = replace(coverage[phase], why=measured.omitted)
    return coverage


def _evidence(run: RunInfo, phase: str) -> Sequence[str]:
    """The tensors that every adapter shows, whatever it taps."""
    model = find_model(run.model, run.config)
    if phase in ("backward", "update"):
        return model.parameters
    return model.buffers if phase == "buffers" else ["loss"]


def _lost(run: RunInfo, measured: ReplayReport, phases: Sequence[str]) -> str:
    """A tensor is either right, with a resolution, or the cause of a finding."""
    for phase in () if measured.findings else phases:
        for name in (
            x for x in _evidence(run, phase) if x not in measured.resolutions.get(phase, {})
        ):
            return f"evidence is missing: nothing was measured of {name}, {phase}"
    return "" if phases else "evidence is missing: nothing was measured"


def _rounding(measured: ReplayReport) -> str:
    return _ROUNDING + " under Winograd's algorithm" * bool(measured.winograd)


def _used(measured: ReplayReport) -> str:
    used = f"uses {measured.used[0]:.0%} of its bounds ({measured.used[1]})"
    wider = f", which allow for Winograd's algorithm in {len(measured.winograd)} of the layers"
    return used + wider * bool(measured.winograd)


def _summary(replay: ReplayReport) -> str:
    steps = ", ".join(map(str, replay.steps))
    parts = [
        f"{sum(replay.checked.values())} tensors at steps {steps}"
        + (" and in eval" if "eval" in replay.checked else ""),
        _used(replay),
        replay.omitted,
    ]
    if replay.derived:
        parts.append(
            f"{len(replay.derived)} hidden tensors were derived, so bounds are wider there"
        )
    if any(entry.gaps for entry in replay.untapped):
        parts.append("taps change the rounding, so the untapped graph is left to the graph check")
    elif replay.untapped:
        parts.append("the untapped graph is bit-identical")
    return "; ".join(filter(None, parts))
