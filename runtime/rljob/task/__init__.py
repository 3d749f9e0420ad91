"""What users bring: datasets, rewards and environments."""
