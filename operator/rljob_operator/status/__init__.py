"""Pure functions from a job's view and plan to its status and events."""
