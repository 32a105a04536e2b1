"""Wrappers around an adapter's trainer."""
