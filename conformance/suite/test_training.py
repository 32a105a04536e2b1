"""What it means for a target to train the way the reference does."""

from conformance._training.resume_check import check_resume
from conformance.suite._case import TrainingCase


def test_meaning(case: TrainingCase) -> None:
    """In float64, its losses, gradients, updates, buffers and logits follow the golden."""
    case.hold(lambda checker: checker.golden(case.target, case.recipe, "float64"))


def test_precision(case: TrainingCase) -> None:
    """In float32 or a mixed precision, they stay inside the golden's envelope for it."""
    case.hold(lambda checker: checker.golden(case.target, case.recipe, case.dtype))


def test_replay(case: TrainingCase) -> None:
    """From its own tensors, every layer and the optimizer give what the reference gives."""
    case.hold(lambda checker: checker.replay(case.target, case.recipe, case.dtype))


def test_graph(case: TrainingCase) -> None:
    """Untapped, from a state in which no ReLU can flip, a whole step gives the reference's."""
    case.hold(lambda checker: checker.graph(case.target, case.recipe, case.dtype))


def test_modes(case: TrainingCase) -> None:
    """A static mode agrees with its framework's dynamic mode."""
    case.hold(lambda checker: checker.modes(case.target, case.recipe, case.dtype))


def test_resume(case: TrainingCase) -> None:
    """It goes on from a checkpoint that another target wrote, with the optimizer's state."""
    case.hold(lambda checker: check_resume(checker, case.target, case.recipe, case.dtype))


def test_pin(case: TrainingCase) -> None:
    """Its losses repeat the ones stored for this platform."""
    target, recipe, required = case.target, case.recipe, case.options.require_pin
    if case.options.update:
        case.hold(lambda checker: checker.update_pin(target, recipe, case.dtype))
    else:
        case.hold(lambda checker: checker.pin(target, recipe, required, case.dtype))
