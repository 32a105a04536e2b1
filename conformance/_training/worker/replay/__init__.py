"""Replay: the reference recomputes each layer from the target's own tensors.

Errors cannot pile up, so the bounds are those of a single operation. It runs inside the worker,
where the tensors are, and needs only NumPy.
"""
