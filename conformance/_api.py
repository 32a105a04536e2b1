"""Checking a model, a training loop or a kernel from a user's own tests."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from conformance._core.errors import CannotJudge
from conformance._core.user_model import IN_WORKER

Factory = str | Callable[..., object]


def assert_conforms(
    target: str,
    model: Factory,
    against: str = "",
    against_model: Factory = "",
    *,
    recipe: str | os.PathLike[str] = "smoke",
    names: Mapping[str, str] | None = None,
    python: str | os.PathLike[str] = "",
    against_python: str | os.PathLike[str] = "",
    device: str = "cpu",
    golden_dir: str | os.PathLike[str] = "",
    update_golden: bool = False,
    allow_inconclusive: bool = False,
    dtype: str | None = None,
    inputs: Factory | os.PathLike[str] = "",
    loss: Factory = "",
    against_loss: Factory = "",
    optimizer: Factory = "",
    against_optimizer: Factory = "",
    convert: str | os.PathLike[str] = "",
) -> str:
    """Hold `model` on `target` to a trusted one, as ``conformance diagnose --model`` does.

    A factory is "module:function", "file.py:function", or a function at the top of a file.
    Losses and optimizers are named in the same ways, and `inputs` may also be a file.
    `names` is the map from your layers to the trusted ones. `dtype` judges only "float32" or only
    "float64". Returns the report. Raises `AssertionError` with it if they differ, and
    `CannotJudge` if there is no verdict, or an inconclusive one that is not allowed.
    """
    __tracebackhide__ = True
    if IN_WORKER in os.environ:
        raise CannotJudge(
            'a factory\'s file runs a check: put that under `if __name__ == "__main__"`.'
        )
    # Workers import this package too, and have none of what these need.
    from conformance._core.verdict import word_of
    from conformance._io.inputs import golden_part
    from conformance._io.recipes import load_recipe
    from conformance._port.check import check_model
    from conformance._port.request import PortRequest
    from conformance._report.build import of_verdict
    from conformance._report.text import describe_diagnosis
    from conformance._runtime.progress import Progress
    from conformance._runtime.settings import make_settings
    from conformance._training.pool import Pool

    request = PortRequest(
        target=target,
        model=_spec(model),
        against=against,
        against_model=_spec(against_model),
        python=os.fspath(python),
        against_python=os.fspath(against_python),
        inputs=os.fspath(inputs) if isinstance(inputs, os.PathLike) else _spec(inputs),
        loss=_spec(loss),
        against_loss=_spec(against_loss),
        optimizer=_spec(optimizer),
        against_optimizer=_spec(against_optimizer),
        convert=os.fspath(convert),
        names=names or {},
        dtype=dtype,
        golden_dir=os.fspath(golden_dir),
        update_golden=update_golden,
    )
    with Pool(make_settings(device=device, workers=1), Progress(None)) as pool:
        outcome = check_model(request, golden_part(load_recipe(os.fspath(recipe)))[0], pool)
    report = describe_diagnosis(
        [of_verdict(x, outcome.info) for x in outcome.verdicts], outcome.skipped
    )
    word = word_of(outcome.verdicts)
    if word == "differs":
        raise AssertionError(report)
    if word == "inconclusive" and not allow_inconclusive:
        raise CannotJudge(report)
    return report


@contextmanager
def audit(
    *,
    every: int = 1,
    accept: Sequence[str] = (),
    references: Mapping[str, Factory] | None = None,
    allow_inconclusive: bool = False,
) -> Iterator[None]:
    """Audit the training inside the block, as ``conformance audit`` does: each `every`th step.

    `accept` has the names that ``--accept`` would take. `references` has, by the name of a custom
    function or operator, a function that computes the same in plain operators.

    On leaving it, raises `AssertionError` with the report if something is wrong, and `CannotJudge`
    if nothing was trained, or if the verdict is inconclusive and that is not allowed.
    """
    __tracebackhide__ = True
    from conformance._audit.command import audit_here
    from conformance._report.text import describe_audit

    with audit_here(every, accept, references or {}) as finish:
        yield
        outcome = finish()
    report = describe_audit(outcome.result)
    if outcome.verdict.differs:
        raise AssertionError(report)
    if outcome.error or not (outcome.verdict.conforms or allow_inconclusive):
        raise CannotJudge(outcome.error or report)


def assert_kernel(
    kernel: Callable[..., object], reference: Callable[..., object], *example_inputs: object
) -> str:
    """Hold `kernel` to `reference`, forward and backward, on cases around the example's arguments.

    The reference is written in the framework's plain operators, and runs in float64. Returns the
    report. Raises `AssertionError` with the smallest failing case, and `CannotJudge` if the example
    itself cannot be judged.
    """
    __tracebackhide__ = True
    from conformance._kernel.search import search_kernel

    conforms, report = search_kernel(kernel, reference, example_inputs)
    if not conforms:
        raise AssertionError(report)
    return report


def _spec(factory: Factory) -> str:
    if isinstance(factory, str):
        return factory
    name, module = getattr(factory, "__qualname__", "<"), inspect.getmodule(factory)
    if "<" in name or not (file := getattr(module, "__file__", None)):
        raise CannotJudge(
            f"the factory {factory!r:.80} cannot be imported by a worker. Define it with `def` at "
            "the top of a file."
        )
    return f"{factory.__module__ if getattr(module, '__package__', '') else file}:{name}"
