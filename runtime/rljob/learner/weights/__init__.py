"""The weights that are trained, and their files."""
