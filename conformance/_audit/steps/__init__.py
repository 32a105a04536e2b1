"""Whole steps of an audited script, held to its other ranks or to a trusted command."""
