"""Benchmarks of `conformance audit`: planted faults, published models, and its cost."""
