"""The operator search, beside the framework."""
