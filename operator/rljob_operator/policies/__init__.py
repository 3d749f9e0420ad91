"""Pure functions that each decide one thing about the life of a job."""
