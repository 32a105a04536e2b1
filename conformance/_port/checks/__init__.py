"""Pairing two models' layers, and judging the port by the trusted one."""
