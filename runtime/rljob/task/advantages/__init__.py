"""The user's `training.advantage.function`, in a process of its own."""
