"""Results in the one form that every report is made from."""
