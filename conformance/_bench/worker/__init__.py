"""Timing, beside the framework."""
