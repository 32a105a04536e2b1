"""What runs are held to: goldens, pins and the divergence list."""
