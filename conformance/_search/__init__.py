"""Searching an operator's options for an example in which a target is wrong."""
