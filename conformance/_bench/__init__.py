"""``conformance bench``: checking, timing and profiling steps and subgraphs."""
