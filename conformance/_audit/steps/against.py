"""Whether a script takes the same steps as a trusted command, from the same weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conformance._audit.steps import causes
from conformance._audit.steps.comparison import StepComparison, renamed, whole
from conformance._audit.steps.gaps import (
    ParameterGap,
    floor_of,
    gradient_gaps,
    other_settings,
    update_gap,
)
from conformance._audit.worker.record import Step
from conformance._core.coverage import Phase, sharp_error
from conformance._core.text import some
from conformance._judge.steps import Gap, count, first_wrong, norm
from conformance._spec.precision import PRECISIONS, coarsest

_MOST_PROBES, _RESEEDED_PROBES = 6, 2
_NOISY = (
    "the difference is within the trusted command's own noise, which is too large to tell, as "
    "from ReLUs that flip or batches that are not seeded"
)
_RANDOM = (
    "the two draw other random numbers, as for dropout, which may explain the difference: "
    "turn that off in both"
)


def judge_against(
    script: Sequence[Sequence[Step]],
    trusted: Sequence[Step],
    probes: Sequence[Sequence[Step]],
    dtypes: Sequence[str],
    steps: int,
    title: str,
) -> StepComparison:
    """Each of the script's `steps` has all its ranks. A probe is a noisy run of the trusted one.

    It stops at the first step that is wrong.
    """
    recorded = [*trusted, *(x for ranks in script for x in ranks)]
    dtype = coarsest([*dtypes, *(x.precision for x in recorded)]) or "float32"
    found = StepComparison(title, dtype)
    compared = min(len(x) for x in (script, trusted, *probes))
    judge, done = _Judge(found, len(probes)), 0
    with np.errstate(all="ignore"):
        while done < compared and judge.step(script[done], [x[done] for x in (trusted, *probes)]):
            done += 1
    if done == compared and not compared == steps == len(trusted):
        why = f"the script took {steps} steps and the trusted command {len(trusted)}"
        why = why if steps != len(trusted) else f"only {compared} of {steps} steps were recorded"
        found.tally.missed("update", f"{why}: pass --steps {max(compared, 1)}")
    if done == compared and judge.is_idle:
        found.tally.missed("update", "no weight moved in the trusted command: raise --steps")
    noise = f", with noise from {len(probes)} more runs" if probes else ""
    found.summary = f"compared with {title} in {compared} step{'s' * (compared != 1)}{noise}"
    return found


class _Judge:
    def __init__(self, found: StepComparison, probes: int) -> None:
        self._found, self._dtype = found, found.dtype
        self._runs: list[list[Step]] = [[] for _ in range(2 + probes)]
        """The steps so far of the script, the trusted command and each probe."""
        self._unlike = self._trusted_draws = self._moved = False

    @property
    def is_idle(self) -> bool:
        return not self._moved and any(x.has_optimizer for x in self._runs[1])

    def step(self, ranks: Sequence[Step], others: Sequence[Step]) -> bool:
        """Returns whether later steps can still be compared."""
        script = whole(ranks)
        trusted, *probes = (renamed(x, script.aliases) for x in others)
        for run, step in zip(self._runs, (script, trusted, *probes), strict=True):
            run.append(step)
        if why := _obstacle(script, trusted, self._dtype):
            self._found.tally.missed("backward", f"at step {script.number}, {why}")
            return False
        self._trusted_draws |= len(set(trusted.draws)) > 1
        draws = any(len(set(x.draws)) > 1 for x in (*ranks, trusted))
        self._unlike |= draws and script.draws != trusted.draws
        gaps = self._gradients(ranks, script, trusted, probes)
        if gaps is None or not self._updates(script, trusted, gaps):
            return False
        self._buffers(script, trusted)
        return True

    def _gradients(
        self, ranks: Sequence[Step], script: Step, trusted: Step, probes: list[Step]
    ) -> dict[str, ParameterGap] | None:
        """None if they part. Clipping hides a wrong scale, so they are compared before it."""
        applied = self._gaps(script, trusted, *probes)
        unclipped = self._gaps(*map(_before_clipping, (script, trusted, *probes)))
        # With another limit, a script may clip a sum and divide it afterwards.
        if script.clipping != trusted.clipping and not _wrong(applied):
            unclipped = applied
        if wrong := _wrong(unclipped):
            cause = causes.of_gradients(wrong, script, trusted, len(ranks))
            loss = sum(sum(x.losses) * x.unscaling for x in ranks) / len(ranks)
            losses = loss, sum(trusted.losses) * trusted.unscaling
            hint = causes.hints(script, trusted, losses, floor_of(self._dtype))
            self._part("backward", unclipped, cause, hint)
            return None
        if _wrong(applied):
            self._part("update", applied, "", causes.of_clipping(script, trusted))
            return None
        for name, gap in applied.items():
            looser = max(gap, unclipped[name], key=lambda x: x.resolution(self._dtype))
            self._count("backward", name, looser)
        return applied

    def _gaps(self, script: Step, trusted: Step, *probes: Step) -> dict[str, ParameterGap]:
        gaps = gradient_gaps(script, trusted, probes, self._dtype)
        for name in (k for k in _wrong(gaps) if self._unlike):
            # A layer may have been dropped at random in one run alone.
            if any(name in x.sizes and not norm(x.ready.get(name, 0)) for x in (script, trusted)):
                gaps[name] = replace(gaps[name], allowed=math.inf, agreement=None)
        return gaps

    def _updates(self, script: Step, trusted: Step, gradients: Mapping[str, ParameterGap]) -> bool:
        key = "settled" if all(x[-1].settled for x in self._runs) else "new"
        gaps = {k: update_gap(k, key, self._runs, self._dtype) for k in gradients}
        vanishing = {k for k, x in gradients.items() if x.vanishes}
        if wrong := _wrong(gaps):
            cause = causes.of_updates(wrong, script, trusted)
            hint = "the gradients agree, so look at the optimizer and its state"
            if key == "settled" and not any(
                update_gap(k, "new", self._runs, self._dtype).is_wrong for k in wrong
            ):
                cause, hint = "", "one of the two changes it after the optimizer's step"
            self._part("update", gaps, cause, hint)
            return False
        for name, gap in gaps.items():
            self._moved |= bool(norm(gap.expected)) or not gap.expected.size
            if settings := other_settings(script.settings.get(name), trusted.settings.get(name)):
                why = f"{settings}, which does not show yet: raise --steps"
                self._found.doubt("update", why, name)
            else:
                self._count("update", name, replace(gap, agreement=0) if name in vanishing else gap)
        return True

    def _buffers(self, script: Step, trusted: Step) -> None:
        limit = sharp_error(self._dtype)
        pairs = ((k, x, trusted.buffers.get(k, x)) for k, x in script.buffers.items())
        names = [k for k, a, b in pairs if norm(a - b) > limit * norm(b)]
        if names and not self._found.notices:
            text = f"buffers differ after step {script.number}, which the verdict leaves out"
            self._found.notices[f"{text}: {some(names, 3)}"] = None

    def _count(self, phase: Phase, name: str, gap: Gap) -> None:
        is_sharp = count(self._found.tally, phase, {name: gap}, _RANDOM if self._unlike else _NOISY)
        if not is_sharp and not self._runs[2:]:
            self._found.wanted = "rounding"

    def _part(self, phase: Phase, gaps: Mapping[str, ParameterGap], cause: str, hint: str) -> None:
        """A `cause` accounts for the numbers, so neither rounding nor chance can be to blame."""
        found, probes = self._found, self._runs[2:]
        reseeded = sum(x[-1].reseeded for x in probes)
        by_chance = self._unlike and not cause and reseeded < _RESEEDED_PROBES
        if not probes:
            found.wanted = "rounding"
        elif by_chance:
            found.wanted = "draws" if self._trusted_draws else ""
        elif not cause and len(probes) < _MOST_PROBES:
            found.wanted = "draws" if reseeded else "rounding"
        step = self._runs[0][-1]
        first = first_wrong(step.number, phase, gaps, "parameters")
        assert first
        if by_chance or not probes:
            found.doubt(phase, _RANDOM if probes else _NOISY, first.where)
        else:
            found.add(first, cause or hint, step)
            found.tally.judged(phase, 0.0)


def _wrong(gaps: Mapping[str, ParameterGap]) -> dict[str, ParameterGap]:
    return {k: x for k, x in gaps.items() if x.is_wrong}


def _before_clipping(step: Step) -> Step:
    return replace(step, applied={k: step.unclipped.get(k, x) for k, x in step.applied.items()})


def _obstacle(script: Step, trusted: Step, dtype: str) -> str:
    """Why the two steps say nothing about each other."""
    if script.number != trusted.number or not script.aliases:
        return "the script did not get the trusted command's weights"
    if any(script.sharing[k] == "other" for k in script.starts):
        return "the ranks split the model in a way that cannot be put together"
    is_scaled = script.unscaling != 1 or trusted.unscaling != 1
    if script.overflows != trusted.overflows or (is_scaled and not (script.new and trusted.new)):
        return "loss scaling skipped other batches in the two: start from a lower scale"
    if not all(math.isfinite(norm(x)) for x in trusted.applied.values()):
        return "the trusted command's gradients are not finite"
    unit = 4 * (PRECISIONS[dtype].short or PRECISIONS[dtype].unit)
    for name, x in trusted.weights.items():
        if norm(script.weights.get(name, x) - x) > unit * norm(x):
            return f"{name} was changed between the step's first call and its backward pass"
    moved = [
        any(not np.array_equal(x, s.old[k]) for k, x in s.new.items()) for s in (script, trusted)
    ]
    if moved[0] != moved[1] and not (script, trusted)[moved[0]].has_optimizer:
        return "only one updates its weights: without an optimizer, each backward pass is a step"
    return ""
