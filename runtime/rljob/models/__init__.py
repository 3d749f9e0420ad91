"""Base models: what we know of each family, and how one is fetched from the hub."""
