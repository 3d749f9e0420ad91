"""Finds the signs that a run's learning is going wrong."""
