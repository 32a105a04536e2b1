"""Scripts that show a finding with only the framework and NumPy."""
