"""The suite's checks: pure functions from runs, goldens and pins to verdicts."""
