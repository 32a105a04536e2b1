"""Measurements of the suite itself. They run from a clone and are not installed."""
