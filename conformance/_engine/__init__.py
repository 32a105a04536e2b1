"""Starts workers, and does each job: check, train, search, port, audit, compare and bench."""
