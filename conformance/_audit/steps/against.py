"""Whether a script takes the same steps as a trusted command, from the same weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conformance._audit.steps import causes
from conformance._audit.steps.activations import Parting, at_the_loss, first_module, forward_agrees
from conformance._audit.steps.assembly import Assembly, renamed, stages, whole
from conformance._audit.steps.batches import describe_other_batch
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.steps.gaps import (
    ParameterGap,
    before_clipping,
    floor_of,
    gradient_gaps,
    other_settings,
    update_gap,
)
from conformance._audit.steps.noise import Noise
from conformance._audit.worker.recording.record import Step
from conformance._core.coverage import Phase, sharp_error
from conformance._core.text import some
from conformance._judge.steps import Gap, count, first_wrong, norm
from conformance._spec.precision import PRECISIONS, coarsest

MOST_PROBES, RESEEDED_PROBES = 6, 2
_NOISY = (
    "the difference is within the trusted command's own noise, which is too large to tell, as "
    "from ReLUs that flip or batches that are not seeded"
)
_RANDOM = (
    "the two draw other random numbers, as for dropout, which may explain the difference: "
    "turn that off in both"
)
_BATCHES = "the two read other batches, so their gradients say nothing"
_GUESSED = (
    "the forward passes differ, but the place of these shards is only a guess: let both commands "
    "build the whole model from one seed, and cut the parts from that"
)


def judge_against(
    script: Sequence[Sequence[Step]],
    trusted: Sequence[Step],
    probes: Sequence[Sequence[Noise]],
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
    judge, done = _Judge(found), 0
    assembly = Assembly(script[0]) if script else None
    with np.errstate(all="ignore"):
        while assembly and done < compared:
            if not judge.step(
                assembly.aligned(script[done]), trusted[done], [x[done] for x in probes]
            ):
                break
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
    def __init__(self, found: StepComparison) -> None:
        self._found, self._dtype = found, found.dtype
        self._script, self._trusted = list[Step](), list[Step]()
        """The steps so far."""
        self._ranks: Sequence[Step] = ()
        self._noises: list[Noise] = []
        """Each probe's, in the present step."""
        self._unlike = self._trusted_draws = self._moved = False

    @property
    def is_idle(self) -> bool:
        return not self._moved and any(x.has_optimizer for x in self._trusted)

    def step(self, ranks: Sequence[Step], theirs: Step, noises: Sequence[Noise]) -> bool:
        """Returns whether later steps can still be compared."""
        script = whole(ranks)
        # In the trusted model's order, which a pipeline's stages need not keep.
        order = {name: i for i, name in enumerate(theirs.start)}
        script.aliases = dict(sorted(script.aliases.items(), key=lambda x: order.get(x[1], 0)))
        self._ranks, self._noises = ranks, [x.renamed(script.aliases) for x in noises]
        self._script.append(script)
        self._trusted.append(trusted := renamed(theirs, script.aliases))
        if why := _missing_part(script, theirs, len(ranks)) or _obstacle(
            script, trusted, self._dtype
        ):
            self._found.tally.missed("backward", f"at step {script.number}, {why}")
            return False
        self._trusted_draws |= len(set(trusted.draws)) > 1
        draws = any(len(set(x.draws)) > 1 for x in (*ranks, trusted))
        self._unlike |= draws and any(x.draws != trusted.draws for x in ranks)
        gaps = self._gradients(script, trusted)
        if gaps is None or not self._updates(script, trusted, gaps):
            return False
        self._buffers(script, trusted)
        return True

    def _gradients(self, script: Step, trusted: Step) -> dict[str, ParameterGap] | None:
        """None if they part. Clipping hides a wrong scale, so they are compared before it."""
        applied = self._gaps(script, trusted, [x.applied for x in self._noises])
        raw = before_clipping(script), before_clipping(trusted)
        unclipped = self._gaps(*raw, [x.unclipped for x in self._noises])
        # With another limit, or by hand, a script may clip a sum and divide it afterwards.
        if script.clipping != trusted.clipping and not _wrong(applied):
            unclipped = applied
        elif trusted.clipping and not script.clipping and _wrong(unclipped):
            summed = replace(script, applied={k: script.summed[k] for k in script.applied})
            if not _wrong(early := self._gaps(summed, raw[1], [x.unclipped for x in self._noises])):
                unclipped = early
        if _wrong(unclipped):
            self._part_in_passes(script, trusted, unclipped)
            return None
        if wrong := _wrong(applied):
            self._part("update", applied, "", causes.of_clipping(wrong, script, trusted))
            return None
        for name, gap in applied.items():
            looser = max(gap, unclipped[name], key=lambda x: x.resolution(self._dtype))
            self._count("backward", name, looser)
        return applied

    def _part_in_passes(self, script: Step, trusted: Step, gaps: dict[str, ParameterGap]) -> None:
        ranks, floor = self._ranks, floor_of(self._dtype)
        cause = causes.of_gradients(_wrong(gaps), script, trusted, ranks)
        if (batch := describe_other_batch(ranks, trusted, floor)) and not cause:
            self._found.doubt("backward", f"at step {script.number}, {_BATCHES}: {batch}")
            self._found.other_batches, self._found.wanted = True, ""
            return
        evidence = ranks, trusted, self._noises, self._dtype
        module = None if batch else first_module(*evidence)
        is_explained = cause or (module and module.is_explained)
        if script.guessed and not is_explained and not forward_agrees(*evidence):
            self._found.doubt("backward", _GUESSED, script.guessed[0])
            return
        loss = sum(sum(x.losses) * x.unscaling for x in ranks) / len(ranks)
        losses = loss, sum(trusted.losses) * trusted.unscaling
        # A pipeline's stages start their backward passes from activations.
        hint = "" if any(stages(ranks)) else causes.of_losses(losses, floor)
        if hint and not is_explained and not batch and forward_agrees(*evidence):
            module = at_the_loss(script.number, losses, floor) or module
        if module:
            hint = f"it follows from {module.finding.where}"
        else:
            hint = causes.of_forward(script, trusted) or hint
        self._part("backward", gaps, cause, hint, module)

    def _gaps(
        self, script: Step, trusted: Step, noises: Sequence[Mapping[str, float]]
    ) -> dict[str, ParameterGap]:
        gaps = gradient_gaps(script, trusted, noises, self._dtype)
        for name in (k for k in _wrong(gaps) if self._unlike):
            # A layer may have been dropped at random in one run alone.
            if any(name in x.sizes and not norm(x.ready.get(name, 0)) for x in (script, trusted)):
                gaps[name] = replace(gaps[name], allowed=math.inf, agreement=None)
        return gaps

    def _update_gap(self, name: str, key: str) -> ParameterGap:
        noise = max((getattr(x, key).get(name, 0.0) for x in self._noises), default=0.0)
        return update_gap(name, key, self._script, self._trusted, noise, self._dtype)

    def _updates(self, script: Step, trusted: Step, gradients: Mapping[str, ParameterGap]) -> bool:
        key = "settled" if all(x.settled for x in (*self._ranks, trusted)) else "new"
        gaps = {k: self._update_gap(k, key) for k in gradients}
        vanishing = {k for k, x in gradients.items() if x.vanishes}
        if wrong := _wrong(gaps):
            cause = causes.of_updates(wrong, script, trusted)
            hint = "the gradients agree, so look at the optimizer and its state"
            if key == "settled" and not any(self._update_gap(k, "new").is_wrong for k in wrong):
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
        if not is_sharp and not self._noises:
            self._found.wanted = "rounding"

    def _part(
        self,
        phase: Phase,
        gaps: Mapping[str, ParameterGap],
        cause: str,
        hint: str,
        module: Parting | None = None,
    ) -> None:
        """A `cause` accounts for the numbers, so neither rounding nor chance can be to blame."""
        found, probes, step = self._found, self._noises, self._script[-1]
        is_explained = cause or (module and module.is_explained)
        reseeded = sum(x.reseeded for x in probes)
        by_chance = self._unlike and not is_explained and reseeded < RESEEDED_PROBES
        if not probes:
            found.wanted = "rounding"
        elif by_chance:
            found.wanted = "draws" if self._trusted_draws else ""
        elif not is_explained and len(probes) < MOST_PROBES:
            found.wanted = "draws" if reseeded else "rounding"
        first = first_wrong(step.number, phase, gaps, "parameters")
        assert first
        if by_chance or not probes:
            found.doubt(phase, _RANDOM if probes else _NOISY, first.where)
            return
        if module:
            own = module.finding.cause or cause or causes.of_forward(step, self._trusted[-1])
            found.add(module.finding, own, step, module.line or step.sources.get("backward", ""))
        found.add(first, cause or hint, step)
        found.tally.judged(phase, 0.0)


def _wrong(gaps: Mapping[str, ParameterGap]) -> dict[str, ParameterGap]:
    return {k: x for k, x in gaps.items() if x.is_wrong}


def _missing_part(script: Step, trusted: Step, ranks: int) -> str:
    """Empty if the ranks together have each element of the trusted model once."""
    if ranks == 1 or not script.aliases:
        return ""
    held = {script.aliases[k]: count for k, count in script.held.items()}
    names = [k for k in trusted.applied if held.get(k) != trusted.sizes[k]]
    if not names:
        return ""
    return (
        f"the ranks' parts do not add up to the trusted model ({some(names, 3)}): let both "
        "commands build the whole model from one seed, and cut the parts from that"
    )


def _obstacle(script: Step, trusted: Step, dtype: str) -> str:
    """Why the two steps say nothing about each other."""
    if script.number != trusted.number or not script.aliases:
        return "the script did not get the trusted command's weights"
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
