"""Fetches the runs that each check needs and hands them to the judge."""

from collections.abc import Container, Iterator
from dataclasses import replace

from conformance._core.axes import FULL
from conformance._core.coverage import blunt_phases, sharp_error
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.verdict import (
    THE_GOLDEN,
    Curves,
    Finding,
    UntappedFinding,
    Verdict,
    demand_sharpness,
)
from conformance._io.goldens.pins import Pin, load_pin, pin_path, save_pin
from conformance._io.inputs import scheduled_rates
from conformance._io.recipes import Recipe
from conformance._io.runs.run import Run
from conformance._io.targets import KnownTarget
from conformance._report.messages import describe_failure
from conformance._training.checks import pin as pins
from conformance._training.checks.golden import check_golden, check_modes, new_verdict
from conformance._training.checks.replay import check_graph, check_replay
from conformance._training.goldens import GoldenStore
from conformance._training.measure import relevant_conventions
from conformance._training.pool import Pool, RunRequest

Selection = Container[tuple[KnownTarget, Recipe]]


def every_step(target: KnownTarget, recipe: Recipe, dtype: str) -> RunRequest:
    return RunRequest(target, recipe, dtype, replay=tuple(range(recipe.steps)), graph=True)


def chosen_steps(target: KnownTarget, recipe: Recipe, dtype: str) -> RunRequest:
    """The first and the last, and the two around a schedule's first change, where a shift shows."""
    rates = scheduled_rates(recipe)
    changes = ((x - 1, x) for x in range(1, len(rates)) if rates[x - 1] != rates[x])
    steps = {0, *next(changes, ()), recipe.steps - 1}
    return RunRequest(target, recipe, dtype, replay=tuple(sorted(steps)), graph=True)


def _is_vague(finding: Finding, dtype: str) -> bool:
    """Replay has no taps to place it with, or only a wide bound."""
    return isinstance(finding, UntappedFinding) or finding.allowed > sharp_error(dtype)


class Checker:
    """Below float64, one run serves all checks of a target on a recipe.

    That of a `replayed` pair carries its replay and its graph check; a `graphed` one's, the latter.
    """

    def __init__(
        self, pool: Pool, store: GoldenStore, replayed: Selection = (), graphed: Selection = ()
    ) -> None:
        self.pool = pool
        self.store = store
        self._replayed, self._graphed = replayed, graphed

    def request(self, target: KnownTarget, recipe: Recipe, dtype: str) -> RunRequest:
        if dtype == "float64":
            return RunRequest(target, recipe, dtype)
        if (target, recipe) in self._replayed:
            return chosen_steps(target, recipe, dtype)
        return RunRequest(target, recipe, dtype, graph=(target, recipe) in self._graphed)

    def run(self, target: KnownTarget, recipe: Recipe, dtype: str) -> Run:
        return self.pool.run(self.request(target, recipe, dtype))

    def golden(self, target: KnownTarget, recipe: Recipe, dtype: str) -> Verdict:
        """Meaning in float64, precision in any other."""
        self._fail_early(target, recipe)
        return self.judge_golden(self.run(target, recipe, dtype), recipe)

    def judge_golden(self, run: Run, recipe: Recipe) -> Verdict:
        verdict = check_golden(
            run,
            lambda conventions: self.store.expected(recipe, conventions),
            self.store.bounds(recipe, run.info.dtype),
            self.store.divergences,
            relevant_conventions(recipe, self.store.golden(recipe).floored),
        )
        if self.store.is_live(recipe, run.info.dtype):
            verdict.summary += (
                "; its bounds were measured for this run: --update-golden stores them"
            )
        return verdict

    def replay(self, target: KnownTarget, recipe: Recipe, dtype: str = "float32") -> Verdict:
        """Where replay is blunt, as without taps, the graph check's findings count as its own."""
        self._fail_early(target, recipe)
        verdicts = self.examine(chosen_steps(target, recipe, dtype))
        own = next(x for x in verdicts if x.check == "replay")
        return verdicts[-1] if verdicts[-1].differs and blunt_phases(own.coverage) else own

    def graph(self, target: KnownTarget, recipe: Recipe, dtype: str = "float32") -> Verdict:
        """If replay is asked for too, the two must be sharp between them."""
        self._fail_early(target, recipe)
        request = replace(self.request(target, recipe, dtype), graph=True)
        if not request.replay:
            return check_graph(self.pool.run(request).info, self.store.divergences)
        verdicts = self.examine(request)
        demand_sharpness(verdicts)
        for verdict in (x for x in verdicts if x.check == "graph"):
            return verdict
        raise Skipped("replay has already found the wrong layer.")

    def examine(self, request: RunRequest) -> list[Verdict]:
        """Replay and the graph check. If either differs, the one that says more is the last."""
        replay, info = self.locate(request), self.pool.run(request).info
        if replay.differs and not info.graph:
            return [replay]
        graph = check_graph(info, self.store.divergences)
        vague = graph.differs and replay.differs and _is_vague(replay.findings[0], request.dtype)
        return [graph, replay] if replay.differs and not vague else [replay, graph]

    def locate(self, request: RunRequest) -> Verdict:
        """Its steps and eval; and every step, if one was left out before a wrong one."""
        verdict = self.judge_replay(request)
        first = next(iter(verdict.findings), None)
        if first and first.step in request.replay and request.replay.index(first.step) < first.step:
            earlier = self.judge_replay(every_step(request.target, request.recipe, request.dtype))
            return earlier if earlier.differs else verdict
        return verdict

    def judge_replay(self, request: RunRequest) -> Verdict:
        info, recipe = self.pool.run(request).info, request.recipe
        golden = self.store.golden(recipe) if self.store.has_golden(recipe) else None
        bounds = self.store.bounds(recipe, request.dtype) if golden else None
        verdict = check_replay(info, bounds, self.store.divergences)
        if verdict.differs:
            # Beside the fault, a report shows how much of it the losses would have told.
            verdict.curves = Curves(info.losses)
            if golden and bounds:
                expected = golden.trajectories[()].losses.tolist()
                verdict.curves = Curves(info.losses, THE_GOLDEN, expected, list(bounds["loss"]))
        return verdict

    def modes(self, target: KnownTarget, recipe: Recipe, dtype: str) -> Verdict:
        assert target.dynamic is not None
        mine, theirs = (
            self.store.expected(recipe, self.golden(side, recipe, dtype).conventions)
            for side in (target, target.dynamic)
        )
        runs = (self.run(side, recipe, dtype) for side in (target, target.dynamic))
        bounds = self.store.bounds(recipe, dtype)
        return check_modes(next(runs), next(runs), mine, theirs, bounds)

    def pin(
        self, target: KnownTarget, recipe: Recipe, required: bool, dtype: str = "float32"
    ) -> Verdict:
        run, folder = self.run(target, recipe, dtype).info, self.store.folder(recipe)
        pin = load_pin(folder, run)
        if pin is None:
            absent = "no pin for this platform"
            if required:
                raise CannotJudge(f"{pin_path(folder, run)}: {absent}. Use --update-golden.")
            raise Skipped(f"{absent}, so the other checks decide. --update-golden adds one.")
        if pins.is_stale(pin, run):
            raise CannotJudge(
                f"the pin {pin_path(folder, run)} is stale: the recipe or its inputs have "
                "changed. Rewrite it with --update-golden."
            )
        upgraded = pins.version_changes(pin, run) and pins.moves(pin, run)
        others = self._other_checks(target, recipe, dtype) if upgraded else ()
        broken = next((verdict for verdict in others if not verdict.conforms), None)
        if broken and not broken.differs:
            raise CannotJudge(f"its losses moved, and {broken.check} cannot tell: {broken.doubt}")
        return pins.check_pin(run, pin, not required, broken)

    def update_pin(self, target: KnownTarget, recipe: Recipe, dtype: str = "float32") -> Verdict:
        """Pin a run only if it is finite, follows the reference and repeats."""
        run, folder = self.run(target, recipe, dtype).info, self.store.folder(recipe)
        path, old = pin_path(folder, run), load_pin(folder, run)
        for other in self._other_checks(target, recipe, dtype):
            if not other.conforms:
                raise CannotJudge(f"refused to pin {path}, because\n{describe_failure(other)}")
        verdict = new_verdict(run, "pin", "its pin")
        if old is None or pins.is_stale(old, run):
            change = "new for this platform" if old is None else "replaced a stale pin"
        elif moved := pins.moves(old, run):
            change = f"moved: {pins.describe_moves(moved)}"
        elif versions := pins.version_changes(old, run):
            change = f"the same losses, now under {versions}"
        else:
            verdict.summary = f"{path}: unchanged"
            return verdict
        again = self.pool.run(RunRequest(target, recipe, dtype, attempt=1)).info
        if moved := pins.moves(Pin.of(run), again):
            raise CannotJudge(
                f"refused to pin {path}: the run does not repeat. A second one differs in "
                f"{pins.describe_moves(moved)}. Find the nondeterministic kernel; try --threads 1."
            )
        save_pin(folder, run)
        verdict.summary = f"{path}: {change}"
        return verdict

    def _fail_early(self, target: KnownTarget, recipe: Recipe) -> None:
        """A missing framework or golden is reported without waiting for a run."""
        self.pool.settings.interpreter(target.adapter)
        if self.store.path(recipe).exists() or not self.store.has_golden(recipe):
            self.store.golden(recipe)

    def _other_checks(self, target: KnownTarget, recipe: Recipe, pinned: str) -> Iterator[Verdict]:
        self._fail_early(target, recipe)
        yield from reversed(self.examine(chosen_steps(target, recipe, pinned)))
        for dtype in FULL if pinned in FULL else (pinned,):
            try:
                yield self.golden(target, recipe, dtype)
                if target.dynamic:
                    yield self.modes(target, recipe, dtype)
            except Skipped:
                continue
