"""Worker processes, their pools, and typed calls to them."""
