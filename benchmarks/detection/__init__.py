"""Plants faults and harmless changes in the real frameworks, and scores the verdicts."""
