"""Training, replay and the graph check, beside the framework."""
