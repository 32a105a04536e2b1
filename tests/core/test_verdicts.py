"""Lost evidence is never a pass."""

import io
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from conformance import Refused, Taps, Unavailable
from conformance._core.coverage import PHASES
from conformance._core.verdict import Finding, coverage_of, demand_sharpness, word_of
from conformance._io.results.result import decode, overall_word
from conformance._io.runs.run import Gap, Untapped
from conformance._report import html, junit, markdown
from conformance._report.build import of_verdict
from conformance._report.coverage import describe_results
from conformance._runtime.progress import Progress
from conformance._runtime.worker.strict import StrictTrainer
from conformance._training.checks.golden import check_golden
from conformance._training.checks.replay import check_graph, check_replay
from support import changed, conformance, one_step, sabotaged

QUANTITIES = ("buffers", "loss", "gradients")


def verdicts_of(run, golden, bounds):
    found = [check_replay(run.info, bounds, []), check_graph(run.info, [])]
    if bounds:
        found.append(check_golden(run, golden.trajectories.__getitem__, bounds, [], ()))
    demand_sharpness(found)
    return found


def with_replay(run, **fields):
    return changed(run, replay=replace(run.info.replay, **fields))


def with_gaps(run, **errors):
    """As a static target's, whose untapped graph is so far from its tapped one at each step."""
    names = {"buffers": "bn1.running_mean", "loss": "loss", "gradients": "fc.weight"}
    untapped = [
        Untapped(step, x, {names[x]: Gap(errors[x], 1, errors[x])} if x in errors else {})
        for step in run.info.replay.steps
        for x in QUANTITIES
    ]
    untapped += [Untapped(3, x, {}) for x in ("eval_logits", "eval_loss")]
    return with_replay(run, rehearsed=True, untapped=untapped)


def wrong_in(measured, phase, name):
    """What the worker reports if that tensor is wrong."""
    finding = Finding(step=0, phase=phase, where=name, error=1e-3, allowed=1e-4)
    return replace(without(measured, phase, name), findings=[finding])


def without(measured, phase, name=None):
    own = {k: x for k, x in measured.resolutions.get(phase, {}).items() if name not in (k, None)}
    return replace(measured, resolutions=measured.resolutions | {phase: own})


def blunted(measured, value):
    own = {k: dict.fromkeys(x, value) for k, x in measured.resolutions.items()}
    return replace(measured, resolutions=own)


@pytest.fixture(scope="module")
def fused(run32):
    """A right run, as from a compiler whose taps change its rounding."""
    return with_gaps(run32, loss=1e-7, gradients=1e-2)


def spoilt(run, tensor, index, factor):
    array = run.tensors[tensor].copy()
    array[index] *= factor
    return changed(run, {tensor: array})


NOT_PASSING = {
    "a wrong layer": lambda x: changed(x, replay=wrong_in(x.info.replay, "backward", "fc.bias")),
    "a wrong graph": lambda x: changed(x, graph=wrong_in(x.info.graph, "backward", "fc.bias")),
    "a blunt graph": lambda x: changed(x, graph=blunted(x.info.graph, 0.01)),
    "an untapped NaN": lambda x: with_gaps(x, loss=1e-7, gradients=math.nan),
    "an untapped loss": lambda x: with_gaps(x, loss=0.01),
    "an untapped gradient": lambda x: with_gaps(x, gradients=0.01),
    "far from the golden": lambda x: spoilt(x, "buffers", (1, 5), 100),
}


@st.composite
def losses_of_evidence(draw):
    """A function from a run and its golden's bounds to the same with less in them."""
    bad, phase = draw(st.sampled_from([math.nan, math.inf])), draw(st.sampled_from(PHASES))
    record, index = draw(st.sampled_from(["replay", "graph"])), draw(st.integers(0, 7))
    tensor = draw(st.sampled_from(["buffers", "gradients", "parameters", "logits"]))
    quantity = draw(st.sampled_from([*QUANTITIES, "updates", "eval_logits"]))

    def in_record(edit):
        def lose(run, bounds):
            own = getattr(run.info, record)
            return changed(run, **{record: own and edit(own)}), bounds

        return lose

    def in_untapped(edit):
        def lose(run, bounds):
            own = run.info.replay.untapped
            return with_replay(
                run, untapped=[*own[:index], *edit(own[index:][:1]), *own[index + 1 :]]
            ), bounds

        return lose

    def not_finite(entries):
        return [replace(x, gaps={"loss": Gap(bad, bad, bad)}) for x in entries]

    return draw(
        st.sampled_from(
            [
                in_record(lambda x: replace(x, findings=[])),
                in_record(lambda x: without(x, phase)),
                in_record(lambda x: blunted(x, bad)),
                in_record(lambda x: replace(x, findings=[], resolutions={}, checked={})),
                in_untapped(lambda _: []),
                in_untapped(not_finite),
                lambda run, bounds: (changed(run, graph=None), bounds),
                lambda run, bounds: (changed(run, {tensor: run.tensors[tensor][:1]}), bounds),
                lambda run, bounds: (changed(run, losses=run.info.losses[:1]), bounds),
                lambda run, bounds: (spoilt(run, tensor, 0, bad), bounds),
                lambda run, bounds: (run, bounds and bounds | {quantity: [bad] * 3}),
            ]
        )
    )


def test_the_graph_check_is_sharp_where_replay_is_not(fused, golden):
    verdicts = verdicts_of(fused, golden, golden.envelopes["float32"].bounds)
    assert word_of(verdicts) == "conforms"
    assert [x.coverage["backward"].is_sharp for x in verdicts] == [False, True, False]
    assert coverage_of(verdicts)["backward"].check == "graph"


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(sorted(NOT_PASSING)), st.booleans(), st.lists(losses_of_evidence(), max_size=3)
)
def test_less_evidence_never_makes_a_pass(fused, golden, case, has_golden, losses):
    run = NOT_PASSING[case](fused)
    bounds = golden.envelopes["float32"].bounds if has_golden or "golden" in case else None
    with np.errstate(all="ignore"):
        for lose in losses:
            run, bounds = lose(run, bounds)
        assert word_of(verdicts_of(run, golden, bounds)) != "conforms"


@pytest.mark.parametrize(
    ("error", "word"), [(math.nan, "differs"), (math.inf, "differs"), (1000, "inconclusive")]
)
def test_the_untapped_graph_counts_without_a_golden(fused, error, word):
    run = with_gaps(fused, loss=1e-7, gradients=error)
    assert check_replay(run.info, None, []).word == word


def test_every_form_of_report_says_inconclusive_and_why(fused, golden, tmp_path, view):
    run = NOT_PASSING["a blunt graph"](fused)
    results = [of_verdict(x, run.info, "") for x in verdicts_of(run, golden, None)]
    (tmp_path / "page.html").write_text(html.render(results, ""))
    header = view(tmp_path / "page.html").inner_text("header")
    for text in (header, markdown.render(results), junit.render(results)):
        assert "inconclusive" in text.lower()
        assert "judged loosely: " in text.lower()


class Lacking:
    """It raises at the calls with these numbers."""

    def __init__(self, *numbers):
        self.numbers, self.calls = numbers, 0

    def train_step(self, *_):
        self.calls += 1
        if self.calls in self.numbers:
            raise Unavailable("no such kernel.")

    evaluate = read = train_step


@pytest.mark.parametrize(
    ("static", "calls", "raised"),
    [
        (False, ["evaluate", "train_step"], Unavailable),
        (True, ["train_step+", "train_step"], Unavailable),
        (False, ["train_step", "evaluate+"], Unavailable),
        (False, ["train_step+", "train_step"], Refused),
        (True, ["train_step+", "train_step", "train_step+"], Refused),
        (False, ["train_step", "evaluate"], Refused),
        (False, ["train_step", "read"], Refused),
    ],
)
def test_only_a_run_that_has_not_trained_may_be_unavailable(static, calls, raised):
    trainer = StrictTrainer(Lacking(len(calls)), static)

    def call(name):
        getattr(trainer, name.rstrip("+"))(None, *[Taps()] * name.endswith("+"))

    for name in calls[:-1]:
        call(name)
    with pytest.raises(raised):
        call(calls[-1])


def test_unavailable_in_the_middle_of_a_run_is_an_error(tmp_path):
    fault = """
import torch, conformance
step = torch.optim.AdamW.step
def once(self):
    if self.state:
        raise conformance.Unavailable("no second step.")
    step(self)
torch.optim.AdamW.step = once
"""
    python = sabotaged(tmp_path, "torch", fault)
    flags = ("-m", "torch_dynamic", "-k", "gpt2 and precision", f"--python=torch={python}")
    result = conformance("test", *flags, "--allow-inconclusive")
    assert result.returncode == 2
    assert "raised Unavailable in the middle of the run: no second step." in result.stdout
    assert "1 failed" in result.stdout


@pytest.mark.slow
def test_an_adapter_that_refuses_taps_is_judged_without_them(tmp_path):
    fault = """
import conformance
from conformance_torch._taps import Tapper
def run(*_):
    raise conformance.Unavailable("no hooks here.")
Tapper.run = run
"""
    flags = (f"--python=torch={sabotaged(tmp_path, 'torch', fault)}", "--dtype=float32")
    result = conformance("diagnose", one_step(tmp_path), "--target=torch_dynamic", *flags)
    assert result.returncode == 0
    assert "it has no taps: no hooks here." in result.stdout
    assert "judged sharply: forward, buffers, backward, update, eval" in result.stdout


def test_off_a_terminal_progress_grows_rarer(monkeypatch):
    now, log = 0, io.StringIO()
    monkeypatch.setattr(
        "conformance._runtime.progress.time", SimpleNamespace(monotonic=lambda: now)
    )
    progress = Progress(log)
    for now in range(600):
        progress.show(f"second {now}")
    assert log.getvalue().split("\n")[:4] == [f"[second {x}]" for x in (20, 60, 140, 260)]


def test_a_result_stored_without_coverage_opens_and_claims_none(tmp_path):
    stored = {"target": "torch_dynamic", "recipe": "smoke", "check": "replay", "dtype": "float32"}
    results = decode(json.dumps({"format": 1, "results": [stored | {"status": "ok"}]}), tmp_path)
    assert overall_word(results) == "conforms"
    [line] = describe_results(results)
    assert line.endswith("did not record its coverage")


def test_progress_keeps_out_of_pytests_line_of_dots(monkeypatch):
    monkeypatch.setattr("conformance._runtime.progress._FIRST_INTERVAL_SECONDS", 0)
    print("..s.", end="", file=(log := io.StringIO()))
    Progress(log, after_open_lines=True).show("step 3")
    assert log.getvalue() == "..s.\n[step 3]\n"
