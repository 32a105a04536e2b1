"""Turning what each job found into results, which all reports are made from."""
