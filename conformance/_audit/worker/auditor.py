"""The audit's end of the seam: it counts steps, and hands what it is told to the judges."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np

from conformance._audit.worker import undo
from conformance._audit.worker.blame import Blame
from conformance._audit.worker.calls import CallJudge
from conformance._audit.worker.events import Events
from conformance._audit.worker.finite import NotFinite, state_of
from conformance._audit.worker.functions.follower import Follower
from conformance._audit.worker.imports import AfterImport
from conformance._audit.worker.invariants.catalogue import INVARIANTS
from conformance._audit.worker.kernels.recognition import Recogniser
from conformance._audit.worker.kernels.references import (
    References,
    describe_unusable,
    reference_flag,
)
from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.listener import Listener
from conformance._audit.worker.parameters import Parameters
from conformance._audit.worker.schedule import Plan, Schedule
from conformance._audit.worker.shield import Shield, describe_failure
from conformance._audit.worker.sites import Names, Site, current_site
from conformance._audit.worker.threads import Threads
from conformance._audit.worker.updates import UpdateJudge
from conformance._core.audit import Observed, Overwrite, Tensors, Watcher, Weight
from conformance._core.controls import RankControls

_LEAST_AFTER_A_STEP = 2000
_COMMUNICATES = (
    "may communicate, so it cannot be run again, and one rank's calls do not show that it is "
    "right: compare it with one process, by --against"
)


class Audit:
    unchanged = staticmethod(undo.unchanged)

    def __init__(
        self,
        plan: Plan,
        changed: Callable[[], None] = lambda: None,
        stop: Callable[[], NoReturn] = sys.exit,
        judging: bool = True,
    ) -> None:
        """It calls `changed` when its summary has changed, and `stop` to end the script."""
        self.plan, self._changed, self.stop = plan, changed, stop
        self._shield = Shield(self._give_up)
        self.shielded = self._shield.call
        self.failure = ""
        """Why it gave up, if its own code failed."""
        self.watchers: list[Watcher] = []
        self.judging = judging
        """False for a trusted script, of which only the listeners want anything."""
        self.correcting = False
        """Ill-conditioned calls get float64's results, to measure what their errors do."""
        self.one_process_twin = False
        """Its gradients are held to those of a run that has no other ranks."""
        self._schedule = Schedule(plan, self._all_optimized)
        self.audited = 0
        self.rank, self.ranks = 0, 1
        """By the framework once training begins, and until then by the launcher."""
        self.follows_fork = self.is_stray = False
        """A fork of a script is either audited, or stray."""
        self.between_steps = True
        self._frameworks: tuple[str, ...] = ()
        self.ledger = Ledger(Names(self.watchers, lambda: self._frameworks), plan.accept)
        self._calls = CallJudge(self.ledger, Blame(self.ledger))
        self._not_finite = NotFinite(self.ledger)
        self._updates, self._recogniser = UpdateJudge(self.ledger), Recogniser()
        self._references = References(plan.references)
        self.reference, self.recognise = self._references.get, self._recogniser.recognise
        self._passes = self._in_step = self._after_step = 0
        self._phase, self._ready, self._optimizers = "forward", False, False
        self._saw_all = False
        """The script has ended, and each of its steps was audited."""
        self._parameters = Parameters(self.watchers, self.ledger.names, self._schedule)
        self.events, self.invariants = Events(self), [x(self) for x in INVARIANTS if judging]
        self.listeners: list[Listener] = [self._parameters, *self.invariants]
        self._threads, self._round_is_complete = Threads(), False

    def follow(self, framework: str, module: str) -> None:
        self.guarded(self._follow)(framework, module)

    def _follow(self, framework: str, module: str) -> None:
        self._frameworks += (framework,)
        self.watchers.append(watcher := importlib.import_module(module).follow(self))
        self.events.follow(watcher)
        watcher.watch(True)

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self.shielded, lambda _, *args: hook(*args), lambda *_: None)

    def _give_up(self, error: Exception) -> None:
        """A watcher that has failed may have lost track, so nothing more is judged."""
        if not self.failure:
            self.failure = f"at step {max(self.ledger.step, 0)}, {describe_failure(error)}"
            if self.plan.steps:
                self.stop()

    def follow_functions(self, kit: Any) -> Follower:
        return Follower(kit, self)

    def after_import(self, module: str, action: Callable[[], None]) -> AfterImport:
        return AfterImport([module], lambda _: self.guarded(action)())

    def close(self) -> None:
        self._shield.defer_signals(False)
        self.events.streams.close()
        for watcher in self.watchers:
            watcher.close()

    @property
    def active(self) -> bool:
        return self.judging and self.audited_now

    @property
    def audited_now(self) -> bool:
        return not self._threads.is_paused and self._is_audited(self.ledger.step)

    @property
    def in_audited_step(self) -> bool:
        """Also while a listener is being told."""
        return self._is_audited(self.ledger.step)

    @property
    def is_paused(self) -> bool:
        return self._threads.is_paused

    @property
    def in_backward(self) -> bool:
        return bool(self._passes)

    @property
    def has_begun(self) -> bool:
        return self.ledger.step >= 0

    @property
    def is_over(self) -> bool:
        """It has taken all the steps that were asked for."""
        return self._schedule.is_over

    def _is_audited(self, step: int) -> bool:
        return self._schedule.is_audited(step) and not self.failure

    def follow_thread(self) -> None:
        self._threads.follow()

    @property
    def is_aside(self) -> bool:
        return self._threads.is_aside

    def _all_optimized(self) -> list[Any]:
        return [x for watcher in self.watchers for x in watcher.optimized() or ()]

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._threads.paused(), np.errstate(all="ignore"):
            yield

    def site(self) -> Site:
        return current_site(self._frameworks, tuple(x.module_type for x in self.watchers))

    def begin_step(self, differentiable: bool) -> None:
        """What follows an update without a gradient, such as a moving average, is still its."""
        if self._threads.is_paused or self._passes or not self.between_steps:
            return
        if self.ledger.step < 0:
            site = self.site()
            in_model = site.module is not None and all(x.is_ready() for x in self.listeners)
            optimizing = any(x.optimized() is not None for x in self.watchers)
            # A constructor may try its model out, or train it.
            building = site.constructing and not (in_model and differentiable and optimizing)
            if building or not (differentiable or in_model):
                return
        elif not differentiable:
            self._after_step += not self.is_aside
            if self._after_step < max(self._in_step, _LEAST_AFTER_A_STEP):
                return
        self._begin()

    def _begin(self) -> None:
        is_first = not self.has_begun
        if is_first:
            self._find_rank()
            self.listeners[:] = [x for x in self.listeners if x.is_wanted()]
        singly = any(x.takes_updates_singly for x in self.listeners)
        self._schedule.in_rounds = self.judging and not singly
        if self._schedule.is_over:
            self.stop()
        self.ledger.step, self.between_steps, self._phase = self._schedule.done, False, "forward"
        self._in_step = self._after_step = 0
        self._shield.defer_signals(self._is_audited(self.ledger.step))
        self._not_finite.trace.clear()
        self.tell(lambda x: x.step_began())
        if is_first:
            self._changed()

    def _find_rank(self) -> None:
        for controls in (getattr(x, "controls", None) for x in self.watchers):
            if isinstance(controls, RankControls) and controls.rank()[1] > 1:
                self.rank, self.ranks = controls.rank()

    def end_step(self, optimizer: Any = None, parameters: Sequence[Any] = ()) -> None:
        if self._threads.is_paused:
            return
        self._catch_up()
        schedule, step, is_open = self._schedule, self.ledger.step, not self.between_steps
        audited, done = self._is_audited(step), schedule.done
        self._round_is_complete = is_open and (
            optimizer is None or schedule.updated(optimizer, parameters, step, audited, True)
        )
        if optimizer is not None and not is_open:
            schedule.updated(optimizer, parameters, step, audited, False)
        if audited:
            self.audited += schedule.done - done  # A round that turns out to have ended already.
        else:
            self._watch_weights(parameters)
        # An optimizer that steps in a gradient hook ends the step only with the backward pass.
        if self._passes:
            self._phase = "backward"
        elif self._round_is_complete:
            self._end_round()
        elif audited:
            self._changed()

    def _end_round(self) -> None:
        schedule, audited = self._schedule, self._is_audited(self.ledger.step)
        schedule.end_round()
        self.between_steps, self._round_is_complete = True, False
        self.audited += audited
        if audited or schedule.is_over:
            self._changed()
        # A script without an optimizer updates its weights after the step's end.
        wanted = self._is_audited(schedule.done) or (audited and not self._optimizers)
        for watcher in self.watchers:
            watcher.watch(wanted or schedule.is_over)

    def _watch_weights(self, parameters: Sequence[Any]) -> None:
        """In a step that is not audited."""
        if self._not_finite.unaudited_step is not None or self.ledger.findings or not parameters:
            return
        with self.paused():
            watcher = next(x for x in reversed(self.watchers) if x.optimized() is not None)
            if watcher.are_finite(parameters):
                return
            spoilt = next((x for x in parameters if state_of([watcher.read(x)])), None)
        if spoilt is not None:
            self._report_not_finite("update", "the new weight", spoilt)

    @property
    def phase(self) -> Any:
        return "forward" if self.is_aside else self._phase

    def forward(self, call: Observed, outputs: Tensors, overwrite: Overwrite | None = None) -> None:
        if not self.active:
            return
        call.site, self._in_step = call.site or self.site(), self._in_step + 1
        # With accumulation, a model's call after a backward pass starts another forward one.
        if call.site.module is not None and not self._passes and not self.is_aside:
            self._phase = "forward"
        overwrite = overwrite if self.correcting and not self.is_aside else None
        self._in_turn(partial(self._judge_forward, self.phase, call, outputs, overwrite))

    def _judge_forward(
        self, phase: str, call: Observed, outputs: Tensors, overwrite: Overwrite | None
    ) -> None:
        self._not_finite.trace.see(phase, call, call.inputs, outputs)
        for listener in self.listeners:
            listener.called(call, outputs)
        if any(x is not None for x in outputs):
            self._calls.judge(phase, call, outputs, overwrite=overwrite)

    def _in_turn(self, action: Callable[[], None]) -> None:
        self._threads.hand_in(action)
        self._catch_up()

    def _catch_up(self) -> None:
        for action in self._threads.due():
            with self._judging():
                action()

    def backward(
        self,
        call: Observed,
        given: Tensors,
        found: Mapping[int, Any],
        overwrite: Overwrite | None = None,
    ) -> None:
        if self.active and found:
            with self._judging():
                self._not_finite.trace.see("backward", call, given, list(found.values()))
                for listener in self.listeners:
                    listener.differentiated(call, given)
                overwrite = overwrite if self.correcting else None
                self._calls.judge("backward", call, given, found, overwrite)

    @contextmanager
    def _judging(self) -> Iterator[None]:
        """A finding is saved at once, since the script may crash."""
        count = len(self.ledger.findings)
        try:
            with self.paused():
                yield
        except Exception as error:
            # The script must not fail for it, and the verdict must not pass it.
            why = f"was not judged, because {describe_failure(error)}"
            self.ledger.blunt(self._phase, "unjudged", "", f"a call {why}", None)
        if len(self.ledger.findings) > count:
            self._changed()

    @contextmanager
    def backward_pass(self, losses: Tensors, scaled: bool, is_whole: bool = True) -> Iterator[None]:
        if self._threads.is_paused or self._passes:
            yield
            return
        self._threads.train_here()
        if self.between_steps:
            self._begin()
        self._catch_up()
        if state_of(losses):
            self._report_not_finite("forward", "the loss")
        self._not_finite.trace.clear()
        self.tell(lambda x: x.backward_began() if is_whole else None)
        self._passes, self._phase, self._ready = 1, "backward", False
        try:
            yield
        finally:
            self._passes, self._phase = 0, "update" if is_whole else "forward"
        if not is_whole:
            return
        self._optimizers = self._optimizers or any(x.optimized() is not None for x in self.watchers)
        self.tell(lambda x: x.backward_ended(losses))
        if self.active:
            with self._judging():
                self._see_gradients(scaled or bool(state_of(losses)))
        if not self._optimizers:
            self._prepare()
            self.end_step()
        elif self._round_is_complete:
            self._end_round()

    def transform_pass(self, is_part: bool) -> AbstractContextManager[None]:
        return self.backward_pass([], False, is_whole=not is_part and not self._all_optimized())

    def _see_gradients(self, may_overflow: bool) -> None:
        for name, gradient in self._parameters.see_gradients():
            if not may_overflow and state_of([gradient]):
                self._report_not_finite("backward", f"the gradient of {name}")
                may_overflow = True

    def _report_not_finite(self, phase: Any, what: str, tensor: Any = None) -> None:
        if not self.judging or self.failure:
            return
        with self._judging():
            if self._is_audited(self.ledger.step):
                self._not_finite.trace_back(phase, what, self.site())
            else:
                self._not_finite.note_unaudited(phase, what, self.site(), tensor)

    def update(
        self,
        operator: str,
        weights: Iterable[Weight],
        clipping: Mapping[str, float] | None = None,
        certain: bool = True,
    ) -> Callable[[], None]:
        if not self.audited_now:
            return lambda: None
        self._prepare()
        self._phase = "update"
        with self.paused():
            own, site = list(weights), self.site()
            after: list[Callable[[], None]] = []
            self.tell(lambda x: after.append(x.updating(own, clipping)))
            if self.judging:
                self._parameters.see_update(x.tensor for x in own)
                after.insert(0, self._updates.step(operator, site, own, clipping, certain))
                after.append(lambda: self._not_finite.see_update(operator, site, own))
        return lambda: self._run(after)

    def rescaling(
        self, operator: str, tensors: Sequence[Any], how: Mapping[str, Any]
    ) -> Callable[[], None]:
        self._prepare()
        self.tell(lambda x: x.rescaling(tensors, how))
        if not self.active or not tensors:
            return lambda: None
        with self.paused():
            own = (operator, self.site(), tensors, self.watchers[-1].gradient, how)
            after = self._updates.rescaling(*own, how.get("dtype", "float32"))
        return lambda: self._run([after])

    def _run(self, actions: list[Callable[[], None]]) -> None:
        with self._judging():
            for action in actions:
                action()

    def _prepare(self) -> None:
        if not self._ready and not self._threads.is_paused:
            self._ready = True
            self.tell(lambda x: x.gradients_ready())

    def tell(self, event: Callable[[Listener], None], always: bool = False) -> None:
        if always or self._is_audited(self.ledger.step):
            with self._judging():
                for listener in self.listeners:
                    event(listener)

    def unjudged(self, phase: str, operator: str, why: str, site: Any = None) -> None:
        if self.judging and self._is_audited(self.ledger.step):
            phase, site = phase or self.phase, site or self.site()
            self._in_turn(partial(self.ledger.blunt, phase, "unjudged", operator, why, site))

    def unrepeatable(self, phase: str, operator: str, site: Any = None) -> None:
        if self.one_process_twin and self.ranks > 1:
            self.count("calls that communicate, and are held only to the trusted run")
        else:
            self.unjudged(phase, operator, _COMMUNICATES, site)

    def unrecognised(self, name: str, site: Any = None, error: Exception | None = None) -> None:
        near = self._recogniser.resemblances.get(name)
        why = f"is a custom kernel whose results are {near or 'those of no known formula'}"
        why = describe_unusable(error) if error else f"{why}: pass {reference_flag(name)}"
        self.unjudged("", name, why, site)

    def report(self, phase: Any, operator: str, cause: str, site: Any = None) -> None:
        if self.judging and self._is_audited(self.ledger.step):
            self._in_turn(partial(self.ledger.fault, phase, operator, cause, site or self.site()))

    def note(self, text: str) -> None:
        self.ledger.note(text)

    def count(self, evidence: str) -> None:
        self.ledger.evidence[evidence] += 1

    def finish(self, stopped: bool = False) -> None:
        """Before the last summary."""
        self._saw_all = not stopped and self.audited == self._schedule.done
        self._threads.train_here()
        if not self.failure:
            self._catch_up()
            with self._judging():
                for invariant in self.invariants:
                    invariant.finish(stopped)

    def summary(self) -> dict[str, Any]:
        """All that a verdict is made of, as plain data."""
        ledger, has_judged = self.ledger, self.judging and self.audited and not self.failure
        notices = self._parameters.notices(self._optimizers, self._saw_all) if has_judged else ()
        unused = [f"--reference {x} matched nothing" for x in self._references.unused if has_judged]
        return {
            "steps": self._schedule.done,
            "audited": self.audited,
            "has_begun": self.has_begun,
            "rank": self.rank,
            "ranks": self.ranks,
            "frameworks": {k: x.version for k, x in zip(self._frameworks, self.watchers)},  # noqa: B905
            "levels": [x.level for x in self.watchers],
            "optimizers": self._optimizers,
            "updates": list(self._parameters.updates()) if has_judged else [],
            "invariants": list(dict.fromkeys(x.kind for x in self.invariants if x.was_checked)),
            "token_weights": [own for x in self.invariants for own in x.token_weights],
            "work": dict(ledger.work),
            "departures": {name: vars(x) for name, x in ledger.departures.items()},
            "ill_conditioned": [vars(x) for x in ledger.ill_conditioned.values()],
            "doubted": ledger.doubted(),
            "accepted": sorted(ledger.accepted.used),
            "waived_phases": sorted(ledger.waived_phases),
            "not_finite_at": self._not_finite.unaudited_step,
            "findings": [vars(x) for x in ledger.findings],
            "coverage": {phase: vars(x) for phase, x in ledger.coverage().items()},
            "evidence": {text: n for text, n in ledger.evidence.items() if n},
            "notices": [*ledger.notices, *notices, *unused],
            "reproducer": ledger.reproducer,
            "failure": self.failure,
        }
