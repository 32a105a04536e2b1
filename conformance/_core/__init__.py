"""The adapter contract, errors, and the records that pass between layers."""
