"""Rewards: built-ins, the user's functions, and outside graders."""
