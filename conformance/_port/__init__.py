"""Holding a user's model to a trusted one, or to the golden that it left.

    two surveys -> pairing -> the trusted side's expectation -> the port's results -> verdicts

In `mine` and `theirs`, mine is the port and theirs the trusted model.
"""
