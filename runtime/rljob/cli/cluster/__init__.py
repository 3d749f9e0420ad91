"""How commands reach a cluster, and the files of a run on it."""
