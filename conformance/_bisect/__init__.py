"""Finding the release, the commit or the compiler's pass at which a verdict changes."""
