"""What a verdict costs, beside a bare script that trains the same steps."""
