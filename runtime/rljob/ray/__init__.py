"""A trainer with several ranks on a cluster: its pods, and the Ray cluster that they form."""
