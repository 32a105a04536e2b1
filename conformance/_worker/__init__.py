"""All that runs in a framework's interpreter. It imports only the standard library and NumPy."""
