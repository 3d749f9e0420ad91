"""Multi-turn environments, which live in worker processes."""
