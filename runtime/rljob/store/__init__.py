"""A run's folder, on a disk or in an object store. Only this package names its files."""
