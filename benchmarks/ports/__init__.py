"""Real ports, right and with planted slips, checked against their originals."""
