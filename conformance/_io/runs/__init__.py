"""A run: what one target did on one recipe."""
