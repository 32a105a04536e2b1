"""Clocks, profilers and memory, inside a worker. Needs only the standard library."""
