"""Runs as one HTML page, which holds its own script and data, and fetches nothing."""
