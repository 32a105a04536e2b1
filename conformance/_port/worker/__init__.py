"""What runs beside a user's model, in its framework's interpreter."""
