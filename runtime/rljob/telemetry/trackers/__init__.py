"""Experiment trackers. Each runs in a process of its own, where it may hang or crash."""
