"""The errors that reach users as plain messages, and the exit statuses."""

CONFORMS, DIFFERS, COULD_NOT_JUDGE = 0, 1, 2


class CannotJudge(Exception):
    """Something stands in the way of a verdict. The message names the cause and the fix."""


class Skipped(CannotJudge):
    """The framework is not installed, or its build lacks the mode or the dtype."""


class WorkerFailed(CannotJudge):
    """A worker raised, crashed, hung or was killed."""
