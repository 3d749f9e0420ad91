"""Pure functions from a job to the objects that it should have."""
