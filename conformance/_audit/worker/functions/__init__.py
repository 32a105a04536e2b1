"""The audit of a framework that cannot report its operators: its Python functions are wrapped."""
