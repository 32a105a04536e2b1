"""What it means for a target's operators to be right beyond the settings that the models use."""

from conformance.suite._operator_case import OperatorCase


def test_operator(operator_case: OperatorCase) -> None:
    """No example is found in which it departs from the reference, unless the list explains it."""
    operator_case.hold()
