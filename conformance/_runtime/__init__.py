"""Running each target in a process of its own, possibly in another environment."""
