"""What the GPU's memory holds: estimates, the split of a shared GPU, and micro-batch sizes."""
