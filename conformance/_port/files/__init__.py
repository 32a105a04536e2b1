"""What is known of a user's model, and its golden."""
