"""What is kept of each step, to compare it with another rank's or another command's."""
