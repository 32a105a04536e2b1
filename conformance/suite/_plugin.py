"""Wires the suite into pytest: its tests, their selection, and the workers behind them."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest

from conformance._core.errors import CannotJudge, Skipped
from conformance._core.text import printable
from conformance._io.goldens.divergences import Divergence, divergence_lists
from conformance._io.leftovers import scratch_folder
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._runtime.progress import Progress
from conformance._search.client import OperatorClient
from conformance._search.excuses import check_entries
from conformance._training.checker import Checker
from conformance._training.goldens import GoldenStore
from conformance._training.pool import Pool, RunRequest
from conformance._training.resume_check import start_resume
from conformance.suite import _matrix
from conformance.suite._case import ClauseCase, TrainingCase
from conformance.suite._operator_case import OperatorCase
from conformance.suite._options import SEED, Options, read_options
from conformance.suite._summary import Summary

_SCRATCH = "conformance_scratch"
_PLACE = Path(__file__).parent


def register(config: pytest.Config) -> None:
    for name, meaning in _matrix.markers().items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    _matrix.reject_unknown_markers(config.option.markexpr)
    try:
        options = read_options(config)
    except CannotJudge as error:
        raise CannotJudge(printable(str(error))) from None
    config.pluginmanager.register(Suite(config, options))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(options))
    if threading.current_thread() is threading.main_thread():
        # So that a cancelled CI job cleans up as Ctrl-C does.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)

        def restore() -> None:
            signal.signal(signal.SIGTERM, before)

        config.add_cleanup(restore)


def _cell(item: pytest.Item) -> _matrix.AnyCell | None:
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((x for x in values if isinstance(x, _matrix.AnyCell)), None)


class Suite:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._selected: list[_matrix.Cell] = []
        self._worker: OperatorClient | None = None
        # Duplicated now, while pytest is not capturing it.
        stderr = os.fdopen(os.dup(2), "w")
        config.add_cleanup(stderr.close)
        self._progress = Progress(stderr, after_open_lines=True)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.module.__name__.startswith(f"{__package__}."):
            check = metafunc.function.__name__.removeprefix("test_")
            special = check in ("operator", "clause")
            recipes, precisions = self._options.recipes, self._options.precisions
            cells = (
                _matrix.named_cells(check) if special else _matrix.cells(check, recipes, precisions)
            )
            parameters = [pytest.param(x, id=x.id, marks=self._marks(x)) for x in cells]
            metafunc.parametrize(f"{check}_case" if special else "case", parameters, indirect=True)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        unnamed = set(_matrix.OPT_IN) - _matrix.named_markers(self._config.option.markexpr)
        unnamed |= {x.name for x in _matrix.unasked_defects(self._config.option.markexpr)}
        recipes = list(self._options.recipes)

        def position(item: pytest.Item) -> tuple[int, bool, str]:
            cell = _cell(item)
            if cell is None:
                return -1, False, ""
            if not isinstance(cell, _matrix.Cell):
                return len(recipes), False, cell.target.name
            return recipes.index(cell.recipe), cell.target is not REFERENCE, cell.target.name

        left_out = [x for x in items if (cell := _cell(x)) and unnamed & set(cell.markers)]
        # Where no chosen precision has a check, pytest would add a skipped test in its place.
        left_out += [x for x in items if x.name.endswith("[NOTSET]") and _PLACE in x.path.parents]
        self._config.hook.pytest_deselected(items=left_out)
        items[:] = sorted((item for item in items if item not in left_out), key=position)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        expression = self._config.option.markexpr
        if not expression or "static" in _matrix.named_markers(expression):
            for target in _matrix.unasked_defects(expression):
                with suppress(Skipped):
                    self._options.settings.interpreter(target.adapter)
                    terminalreporter.line(
                        f"{target.name} is known to fail: {target.spec.known_defect}. "
                        f"It runs only with -m {target.name}."
                    )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected = [x for x in map(_cell, session.items) if isinstance(x, _matrix.Cell)]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """pytest-xdist's workers share one scratch folder, so no run is made twice."""
        node.workerinput[_SCRATCH] = str(self._shared_scratch)
        node.workerinput[SEED] = self._options.profile.seed

    @pytest.fixture
    def case(self, request: pytest.FixtureRequest) -> TrainingCase:
        cell = request.param
        reference = any(x.target is REFERENCE and x.recipe == cell.recipe for x in self._selected)
        return TrainingCase(cell, self._options, request.node, lambda: self._checker, reference)

    @pytest.fixture
    def operator_case(self, request: pytest.FixtureRequest) -> Iterator[OperatorCase]:
        cell = request.param
        worker = partial(self._resident, cell.target)
        with self._pool.occupy(1, training=False):
            yield OperatorCase(
                cell, self._options, request.node, worker, lambda: self._listed, self._progress
            )

    @pytest.fixture
    def clause_case(self, request: pytest.FixtureRequest) -> ClauseCase:
        return ClauseCase(request.param, self._options, request.node, lambda: self._checker)

    def _marks(self, cell: _matrix.AnyCell) -> list[pytest.MarkDecorator]:
        marks = [getattr(pytest.mark, name) for name in cell.markers]
        if self._config.pluginmanager.hasplugin("xdist"):
            marks.append(pytest.mark.xdist_group(_matrix.group_of(cell)))
        return marks

    def _resident(self, target: KnownTarget) -> OperatorClient:
        """One at a time: a target's tests come in a row."""
        if self._worker is None or self._worker.target != target:
            if self._worker:
                self._worker.close()
            self._worker = OperatorClient(target, self._options.settings, self._pool.scratch)
            self._config.add_cleanup(self._worker.close)
        return self._worker

    @cached_property
    def _listed(self) -> list[Divergence]:
        lists = divergence_lists(self._options.golden_root)
        for path, own in lists.items():
            check_entries(own, path)
        return [entry for own in lists.values() for entry in own]

    @cached_property
    def _shared_scratch(self) -> Path:
        stack = ExitStack()
        self._config.add_cleanup(stack.close)
        return stack.enter_context(scratch_folder())

    @cached_property
    def _pool(self) -> Pool:
        shared = getattr(self._config, "workerinput", {}).get(_SCRATCH)
        # A pytest-xdist worker on another machine has a folder of its own.
        scratch = Path(shared) if shared and Path(shared).is_dir() else None
        pool = Pool(self._options.settings, self._progress, scratch)
        self._config.add_cleanup(pool.close)
        return pool

    @cached_property
    def _checker(self) -> Checker:
        store = GoldenStore(self._options.golden_root, self._pool)
        replayed, graphed = (
            {(x.target, x.recipe) for x in self._selected if x.check == check}
            for check in ("replay", "graph")
        )
        checker = Checker(self._pool, store, replayed, graphed)
        # A pytest-xdist worker cannot know which of the tests will come to it.
        if not hasattr(self._config, "workerinput"):
            for cell in (x for x in self._selected if store.has_golden(x.recipe)):
                self._pool.start(*(checker.request(x, cell.recipe, cell.dtype) for x in cell.sides))
                if cell.check == "resume":
                    start_resume(self._pool, RunRequest(cell.target, cell.recipe, cell.dtype))
        return checker
