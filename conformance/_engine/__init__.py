"""Starts workers, and does each job: check, train, search, port, compare and bench."""
