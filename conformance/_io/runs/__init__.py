"""A run: what one target did on one recipe, and how a worker records it."""
