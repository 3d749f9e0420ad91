"""The commands that take a run's results away."""
