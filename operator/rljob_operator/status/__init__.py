"""Pure functions from a view and its plan to what the user is told: the status and events."""
