"""Putting verdicts and progress in front of people."""
