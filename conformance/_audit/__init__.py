"""`conformance audit`: any training script, judged call by call."""
