"""The half beside the framework. Like every `worker` package, it needs only NumPy."""
