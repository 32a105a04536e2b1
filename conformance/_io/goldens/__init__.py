"""What runs are held to: goldens, pins and the divergence list, and the folder they live in."""
