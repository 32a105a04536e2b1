"""Judging: pure functions from runs, goldens and pins to verdicts."""
