"""What must hold in any training, whatever the framework computes. Each reads only what ran."""
