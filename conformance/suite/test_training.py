"""What it means for a target to train ResNet-50 the way the reference does."""

from conformance._training.relay import check_resume
from conformance.suite._case import Case


def test_meaning(case: Case) -> None:
    """In float64, its losses, gradients, updates, buffers and logits follow the golden."""
    case.hold(lambda checker: checker.golden(case.target, case.recipe, "float64"))


def test_precision(case: Case) -> None:
    """In float32, they stay inside the golden's noise envelope."""
    case.hold(lambda checker: checker.golden(case.target, case.recipe, "float32"))


def test_replay(case: Case) -> None:
    """From its own float32 tensors, every layer and the optimizer give what the reference gives."""
    case.hold(lambda checker: checker.replay(case.target, case.recipe))


def test_modes(case: Case) -> None:
    """A static mode agrees with its framework's dynamic mode."""
    case.hold(lambda checker: checker.modes(case.target, case.recipe, case.dtype))


def test_resume(case: Case) -> None:
    """It goes on from a checkpoint that another target wrote, with the optimizer's state."""
    case.hold(lambda checker: check_resume(checker, case.target, case.recipe))


def test_pin(case: Case) -> None:
    """Its float32 losses repeat the ones stored for this platform."""
    if case.options.update:
        case.hold(lambda checker: checker.update_pin(case.target, case.recipe))
    else:
        case.hold(lambda checker: checker.pin(case.target, case.recipe, case.options.require_pin))
