"""Matching the steps of two runs or logs, and judging their losses."""
