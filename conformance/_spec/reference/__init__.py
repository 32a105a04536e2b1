"""The executable specification: training in plain NumPy, behind the adapter contract."""
