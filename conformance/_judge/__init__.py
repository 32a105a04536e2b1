"""The judge: from evidence and tolerances to rulings. It needs only NumPy, to run anywhere."""
