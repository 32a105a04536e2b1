"""`conformance compare`: two runs or loss logs."""
