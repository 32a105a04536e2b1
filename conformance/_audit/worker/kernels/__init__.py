"""What a custom kernel means: the reference that its user gave, or a formula that fits it."""
