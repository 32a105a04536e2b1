"""What it means for an adapter to keep the contract."""

from conformance.suite._case import ClauseCase


def test_clause(clause_case: ClauseCase) -> None:
    """It keeps this clause. A skip says what it lacks, and what is lost by that."""
    clause_case.hold()
