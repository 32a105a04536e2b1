"""The contract tests: what an adapter gets wrong, or lacks, apart from any number."""
