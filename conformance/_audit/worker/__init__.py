"""The audit of a user's script, which runs inside the script's own process."""
