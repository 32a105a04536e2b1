"""`conformance run`: targets trained in step, for any length, with logs and checkpoints."""
