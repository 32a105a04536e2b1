"""The tests that ``pytest conformance`` collects. Nothing here is public API."""
