"""The suite and `conformance run`: seeded runs of each target, held to goldens and to replay."""
